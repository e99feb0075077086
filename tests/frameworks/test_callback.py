import pytest
import torch

import dtypescope as ds
from tests.frameworks.trainers import logged, make_trainer
from tests.record.helpers import alarms, footprint


def trained(folder, *callbacks, steps=6):
    torch.manual_seed(0)
    trainer = make_trainer(folder, callbacks=callbacks, max_steps=steps)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("options", "traced", "steps"),
    [({}, slice(0, 5), 6), ({"step": 4}, slice(3, 4), 6), ({"step": 2, "updates": 2, "stop": True}, slice(1, 3), 3)],
)
def test_it_traces_the_chosen_steps(tmp_path, capsys, options, traced, steps):
    callback, plain = ds.TraceCallback(**options), logged(trained(tmp_path))
    trainer = trained(tmp_path, callback)
    assert logged(trainer) == plain[:steps]
    assert callback.trace.losses == pytest.approx(plain[traced], abs=1e-4)  # some versions round their log
    assert alarms(callback.trace) == []
    assert str(callback.trace) in capsys.readouterr().out
    assert "training_step" not in vars(trainer)


def test_a_crash_ends_the_trace_and_propagates(tmp_path):
    callback = ds.TraceCallback(step=2, show=False)
    trainer = make_trainer(tmp_path, max_steps=3)
    trainer.add_callback(callback)
    trainer.model.model.norm.register_forward_hook(lambda _, __, out: out.half() if trainer.state.global_step else out)
    patched = footprint(trainer.model)[:7]
    with pytest.raises(RuntimeError, match="dtype"):
        trainer.train()
    assert callback.trace.findings[0].rule == "layer-dtype-mismatch"
    assert footprint(trainer.model)[:7] == patched
    assert not {"training_step", "clip_grad_norm_"} & {*vars(trainer), *vars(trainer.accelerator)}


def test_a_step_that_never_comes_is_pointed_out(tmp_path):
    callback = ds.TraceCallback(step=50)
    with pytest.warns(UserWarning, match="ended at step 2, before step 50"):
        trained(tmp_path, callback, steps=2)
    assert callback.trace is None


def test_bad_arguments_are_named():
    with pytest.raises(ds.DtypescopeError, match="step must be a whole number"):
        ds.TraceCallback(step=0)
