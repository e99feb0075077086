"""For a GPU, backward runs on another thread with no Python stack. Here it is made to do so on a CPU."""

import _thread
import threading
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests.diagnose.cases import CASES
from tests.diagnose.test_cases import each, traced

pytestmark = pytest.mark.filterwarnings("ignore")
WITH_WORK_IN_BACKWARD = ("reentrant-checkpoint-side-output", "checkpoint-recompute-mismatch", "nan-in-backward")


def on_a_bare_thread(run_backward, outputs, *args, **kwargs):
    if threading.current_thread() is not threading.main_thread():
        return run_backward(outputs, *args, **kwargs)
    # Only C callables, so that the thread has no frame. The engine would hand the modes on by itself.
    jobs = [partial(torch._C._push_on_torch_dispatch_stack, mode) for mode in _get_current_dispatch_mode_stack()]
    pops = [partial(torch._C._pop_torch_dispatch_stack, None)] * len(jobs)
    done, results = threading.Event(), []
    engine = partial(torch.autograd.Variable._execution_engine.run_backward, outputs, *args, **kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.unraisablehook", lambda report: (results.append(report.exc_value), done.set()))
        _thread.start_new_thread(results.extend, (map(partial.__call__, [*jobs, engine, *pops, partial(done.set)]),))
        done.wait()
    if isinstance(results[-1], BaseException):
        raise results[-1]
    return results[len(jobs)]


@pytest.mark.parametrize("fixed", [False, True])
@each([case for case in CASES if case.rule in WITH_WORK_IN_BACKWARD])
def test_the_trace_is_the_same(monkeypatch, case, fixed):
    def outline(trace):
        ops = [(op.name, op.phase, trace.module_of(op.call), op.forward, op.outputs) for op in trace.ops]
        return ops, repr(trace.params), trace.notes, [(finding.rule, finding.where) for finding in trace.findings]

    expected = outline(traced(case, fixed)[1])
    monkeypatch.setattr(
        torch.autograd, "_engine_run_backward", partial(on_a_bare_thread, torch.autograd._engine_run_backward)
    )
    assert outline(traced(case, fixed)[1]) == expected
