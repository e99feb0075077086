import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dtypescope as ds
from dtypescope.data import Facts, Finding
from dtypescope.render.flow.casts import chains, tallies
from dtypescope.render.flow.html import flow_html
from dtypescope.render.flow.layout import MOST_ROWS, lay_out
from dtypescope.render.flow.model import Cast, Mark, Weight
from dtypescope.render.flow.picture import flow_drawing
from dtypescope.render.flow.text import flow_lines
from tests.frameworks.trainers import make_trainer
from tests.render import steps


def rows_of(trace, findings=()):
    return lay_out(trace, findings).rows


def row(rows, label):
    return next(row for row in rows if row.label == label)


def edges(rows):
    """(from, to, dtype, gradient) for each edge, found by following the wires as a reader would."""
    starts, found = {}, set()
    for current in rows:
        assert {wire.lane for wire in current.wires if wire.kind in ("through", "end")} == set(starts)
        for wire in current.wires:
            if wire.kind in ("tap", "end"):
                found.add((starts[wire.lane], current.label, wire.dtype, wire.gradient))
            if wire.kind == "end":
                del starts[wire.lane]
        for wire in current.wires:
            if wire.kind == "out":
                assert wire.lane not in starts
                starts[wire.lane] = current.label
    assert not starts
    return found


def test_identical_layers_fold_into_one():
    rows = rows_of(steps.healthy(30))
    assert [row.label for row in rows][:8] == ["batch", "embed", "layers.0-29", "norm", "up", "down", "add", "head"]
    assert row(rows, "layers.0-29").times == "×30"


def test_edges_are_the_real_data_flow_with_the_residual():
    assert edges(rows_of(steps.healthy())) >= {
        ("batch", "embed", "int64", False),
        ("embed", "norm", "fp32", True),
        ("norm", "up", "fp32", True),
        ("up", "down", "fp16", True),
        ("down", "add", "fp16", True),
        ("embed", "add", "fp32", True),
        ("add", "head", "fp32", True),
    }
    assert len(edges(rows_of(steps.healthy()))) == 8  # and the head's to the loss


def test_casts_carry_their_cause():
    rows = rows_of(steps.healthy())
    assert row(rows, "up").casts == (Cast("fp32", "fp16", "autocast"),)
    assert row(rows, "add").casts == (Cast("fp16", "fp32", "promotion"),)
    assert Cast("fp16", "fp32", "explicit", "your code") in rows[-1].casts
    assert row(rows, "up").weights == (Weight("fp32", "ok"),)


def test_casts_are_summed_up_with_the_narrowing_ones_first():
    assert [(tally.cast[:3], tally.where) for tally in tallies(lay_out(steps.healthy(30), ()))] == [
        (("fp32", "fp16", "autocast"), "up, down, head"),
        (("fp16", "fp32", "promotion"), "add"),
        (("fp16", "fp32", "explicit"), "pow"),
    ]
    plain = steps.step(steps.net())
    assert "the activations are fp32 throughout" in flow_html(plain, lay_out(plain, ()))


def test_a_round_trip_is_one_chain():
    up, down = Cast("fp16", "fp32", "explicit"), Cast("fp32", "fp16", "autocast")
    assert chains([up, down, up]) == [[up, down], [up]]


def test_a_loss_scale_that_is_too_high_does_not_split_the_layers():
    trace = steps.step(steps.net(12), amp=torch.float16, scale=2.0**19)
    assert "nonfinite" in {param.grad for param in trace.params.values()}
    rows = rows_of(trace)
    assert (row(rows, "layers.0-11").count, [row for row in rows if row.marks]) == (12, [])


def test_a_finding_that_points_at_an_op_blames_no_bystander():
    trace = steps.healthy(1)
    op = next(n for n, op in enumerate(trace.ops) if trace.module_of(op.call) == "layers.0.down")
    finding = Finding("rule", "error", "", "", "", where=("layers.0.down", "layers.0.norm"), op=op)
    assert [(row.label, row.marks) for row in rows_of(trace, [finding]) if row.marks] == [
        ("down", (Mark("error", "starts here"),))
    ]


def test_a_region_names_who_entered_it():
    flow = lay_out(steps.healthy(), ())
    (region,) = row(flow.rows, "up").regions
    assert flow.bands[region].title.startswith("autocast fp16")
    assert flow.bands[region].who.startswith("entered by your code at steps.py:")


def test_a_differing_layer_stands_out_and_the_rest_repeat():
    model = steps.net(12)
    model.layers[5].up.requires_grad_(False)
    layers = [row for row in rows_of(steps.step(model)) if row.name == "layers."]
    assert [(row.label, row.kind, row.differs) for row in layers] == [
        ("layers.0-4", "header", False),
        ("layers.5", "header", True),
        ("layers.6-11", "repeat", False),
    ]
    assert layers[2].detail == "as in layers.0-4"


def test_two_kinds_of_layer_in_turn_are_drawn_once_each():
    model = steps.net(20)
    for layer in model.layers[1::2]:
        layer.up.requires_grad_(False)
    labels = [row.label for row in rows_of(steps.step(model)) if row.name == "layers."]
    assert labels == ["layers.0", "layers.1", "layers.2-19"]


def test_the_failing_op_is_marked_and_what_follows_never_ran():
    rows = rows_of(steps.crash())
    (failed,) = [row for row in rows if Mark("error", "failed") in row.marks]
    assert (failed.module, failed.dtype, failed.weights[0].dtype) == ("layers.4.up", None, "fp16")
    assert [row.label for row in rows if row.kind == "never"] == ["down", "layers.5-7", "head"]
    assert not any(row.gradient for row in rows)


def test_blamed_parameters_mark_their_module():
    blame = Finding("rule", "error", "title", "message", "fix", where=("head.weight",))
    marked = [row.label for row in rows_of(steps.unscale_failure(), [blame]) if row.marks]
    assert marked == ["head"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradients_run_through_a_checkpoint(reentrant):
    flow = lay_out(steps.step(steps.net(3, reentrant)), ())
    assert [flow.bands[region].style for region in row(flow.rows, "layers.0-2").regions] == ["checkpoint"]
    assert {("embed", "norm", "fp32", True), ("up", "down", "fp32", True)} <= edges(flow.rows)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_no_gradient_enters_a_reentrant_checkpoint_whose_input_needs_none():
    model = steps.net(3, reentrant=True)
    model.embed.requires_grad_(False)
    rows = rows_of(steps.step(model))
    assert (row(rows, "head").gradient, row(rows, "up").gradient) == ("fp32", None)
    assert row(rows, "up").weights == (Weight("fp32", "missing"),)


def test_the_gradient_stops_at_a_detach():
    model = steps.net(1)
    model.head.register_forward_pre_hook(lambda _, args: args[0].detach())
    rows = rows_of(steps.step(model))
    assert [row.label for row in rows if row.gradient and row.kind == "module"] == ["head"]


def test_an_idle_trainable_module_is_listed():
    model = steps.net(1)
    model.spare = nn.Linear(2, 2)
    assert [(row.label, row.weights) for row in rows_of(steps.step(model)) if row.kind == "never"] == [
        ("spare", (Weight("fp32", "missing"),))
    ]


def test_only_the_first_infinity_is_marked():
    model = steps.net(6)
    model.layers[3].up.weight.data *= 1e6
    marked = [row for row in rows_of(steps.step(model, amp=torch.float16)) if row.marks and row.kind != "repeat"]
    assert [row.module for row in marked] == ["layers.3.up"]


def test_the_pass_that_failed_is_the_one_shown():
    model = steps.net(2)
    flow = lay_out(steps.step(model, steps=4, before=lambda number: number == 2 and model.head.half()), ())
    assert "pass 3 of 3" in flow.caption
    assert row(flow.rows, "head").marks == (Mark("error", "failed"),)


def test_an_evaluation_pass_is_left_out():
    model = steps.net(2)

    def evaluate(_):
        with torch.no_grad():
            model.eval()(torch.arange(3))
        model.train()

    flow = lay_out(steps.step(model, before=evaluate), ())
    assert [row.label for row in flow.rows].count("embed") == 1
    assert not any(row.regions for row in flow.rows)


def test_a_peft_wrapper_is_one_row_with_both_dtypes():
    import peft

    model = peft.get_peft_model(steps.net().half(), peft.LoraConfig(target_modules=["up"]))
    up = row(rows_of(steps.step(model, amp=torch.float16)), "up")
    assert (up.detail, up.weights) == ("Linear with LoRA", (Weight("fp16", "frozen"), Weight("fp32", "ok")))


def test_a_model_that_cannot_fold_is_cut_short_without_recursion():
    model = nn.Sequential(*(part for _ in range(400) for part in (nn.Linear(2, 2), nn.Tanh())))
    trace = steps.step(model, torch.ones(1, 2))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200)
    try:
        rows = rows_of(trace)
    finally:
        sys.setrecursionlimit(limit)
    assert len(rows) <= MOST_ROWS
    assert sum(row.count for row in rows if row.kind in ("module", "repeat")) == 800
    assert edges(rows)


def test_nothing_recorded_still_draws():
    flow = lay_out(Facts(), ())
    assert "No forward pass" in flow_html(Facts(), flow)
    assert flow_drawing(flow).height > 0


def test_ops_outside_any_module_are_drawn():
    weight = torch.ones(3, requires_grad=True)
    with ds.trace(nn.Identity(), show=False) as trace:
        (weight * 2).half().sum().backward()
    assert Cast("fp32", "fp16", "explicit", "your code") in rows_of(trace)[-1].casts


class Wired(nn.Module):
    """Each layer reads the sum of any earlier results."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads
        for number in range(len(reads)):
            self.add_module(f"at{number}_", nn.Bilinear(2, 2, 2))

    def forward(self, x):
        results = [x]
        for layer, (a, b) in zip(self.children(), self.reads, strict=True):
            results.append(layer(results[a % len(results)], results[b % len(results)]))
        return results[-1]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=12))
def test_any_wiring_is_drawn_exactly(reads):
    trace = steps.step(Wired(reads), torch.ones(1, 2))
    flow = lay_out(trace, ())
    names = ["batch", *(f"at{number}_" for number in range(len(reads)))]
    wired = {(names[source % (n + 1)], names[n + 1]) for n, pair in enumerate(reads) for source in pair}
    assert {(a, b) for a, b, _, _ in edges(flow.rows) if b in names} == wired
    fed = {param.module for param in trace.params.values() if param.grad != "missing"}
    assert {row.label for row in flow.rows if row.kind == "module" and row.gradient} == fed
    assert len(flow_lines(flow)) > len(reads)


def test_the_batch_row_shows_the_tokens_under_the_trainer(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    with ds.trace(trainer.model) as trace:
        trainer.train()
    batch = row(rows_of(trace), "batch")
    assert batch.dtype == "int64"
    assert batch.detail.startswith("[2×")
