import pytest

import dtypescope as ds
from tests.lab.screen import Screen


@pytest.fixture
def open_lab():
    """Makes Labs, and closes them after the test."""
    labs = []

    def opened(recipe=None, *, run=False):
        labs.append(ds.Lab(recipe))
        if run:
            labs[-1].run()
        return labs[-1], Screen(labs[-1])

    yield opened
    for lab in labs:
        lab.close()
