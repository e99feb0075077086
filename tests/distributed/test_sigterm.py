"""A rank that is sent SIGTERM while it waits inside torch, where Python can't handle signals."""

import signal

import pytest

import dtypescope as ds
from tests.distributed.launching import run

SCRIPT = """
import multiprocessing, os, signal, sys, threading, time
import torch.distributed
import dtypescope as ds
from tests.distributed.models import Net, batch

model = Net()
with ds.trace(model, save_to=sys.argv[1]):
    model(batch(0, 0)).backward()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start()
    time.sleep(1)
    worker.terminate()
    worker.join()
    time.sleep(3)
    print("the worker ended with", worker.exitcode, flush=True)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    torch.distributed.HashStore().wait(["a peer that never comes"])
"""


@pytest.mark.slow
def test_a_stuck_rank_writes_its_trace_and_ends_but_not_when_its_worker_is_terminated(tmp_path):
    script = tmp_path / "stuck.py"
    script.write_text(SCRIPT)
    code, output = run(script, tmp_path, seconds=200)
    assert (code, output.strip()) == (128 + signal.SIGTERM, f"the worker ended with {-signal.SIGTERM}")
    trace = ds.load(tmp_path)
    assert (trace.error.type, len(trace.losses)) == ("Terminated", 1)
    assert "HashStore().wait" in trace.source(trace.error.source).code
    assert {param.grad for param in trace.params.values()} == {"ok"}
