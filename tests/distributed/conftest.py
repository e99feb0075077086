import json

import pytest
from filelock import FileLock

import dtypescope as ds
from tests.distributed.launching import torchrun


class Scenarios:
    """What the two ranks of `scenarios.py` left."""

    def __init__(self, root):
        self.root = root

    def _folder(self, name):
        if (failure := self.root / name / "failure.txt").exists():
            pytest.fail(failure.read_text())
        return self.root / name

    def trace(self, name):
        trace = ds.load(self._folder(name))
        assert len(trace.other_ranks) == 1
        assert not any(rank.truncated for rank in (trace, *trace.other_ranks)), trace.notes
        return trace

    def runs(self, name):
        """For each rank, what its untraced and its traced run gave."""
        return [json.loads((self._folder(name) / f"runs-{rank}.txt").read_text()) for rank in range(2)]


@pytest.fixture(scope="session")
def scenarios(tmp_path_factory, request):
    """One launch serves every test, and every xdist worker."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / "scenarios"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            root.mkdir()
            (root / "launch.txt").write_text(json.dumps(torchrun("-m", "tests.distributed.scenarios", root)))
    code, output = json.loads((root / "launch.txt").read_text())
    assert code == 0, output[-6000:]
    return Scenarios(root)
