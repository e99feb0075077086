"""`python -m dtypescope`."""

import sys

from dtypescope.cli import main

if __name__ == "__main__":
    sys.exit(main())
