"""Two real gloo ranks under each engine. `scenarios.py` says what each scenario runs."""

import pytest

import dtypescope as ds
from tests.distributed.models import Net, batch

pytestmark = pytest.mark.slow

ENGINES = ["ddp", "fsdp2", "zero0", "zero1", "zero2", "zero3"]
HEALTHY = [
    *(f"{engine}{variant}" for engine in ENGINES for variant in ("", "-frozen", "-detaches")),
    *("ddp-compressed", "ddp-compiled", "ddp-finds-unused", "fsdp2-checkpointed", "fsdp2-found", "zero3-found"),
    *("zero0-fp32", "zero0-fp16", "zero1-fp32-accumulation", "zero2-accumulates", "zero2-fp16", "zero3-fp16"),
    *("zero2-small-steps", "zero2-offloaded", "zero3-offloaded", "zero3-quantised", "fsdp1", "pipeline"),
    *("trainer-ddp", "trainer-fsdp2", "trainer-zero2", "trainer-zero3"),
]
NAMES = [name for name, _ in Net().named_parameters()]


def faults(trace):
    return [(finding.rule, finding.severity) for finding in trace.findings if finding.severity != "info"]


def ranks(trace):
    return sorted((trace, *trace.other_ranks), key=lambda rank: rank.engine.rank)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_quiet(scenarios, name):
    trace = scenarios.trace(name)
    assert trace.error is None
    assert faults(trace) == []


@pytest.mark.parametrize("name", [*HEALTHY, "ddp-unused-step-2", "zero3-crash", "fsdp2-crash", "zero3-born-sharded"])
def test_tracing_changes_no_loss_weight_or_exception_and_adds_no_collective(scenarios, name):
    for run in scenarios.runs(name):
        assert run["traced"] == run["plain"]
        assert run["plain"].get("collectives", 1) > 0
        assert not run["traced"].get("left")


@pytest.mark.parametrize("name", [*ENGINES, "zero2-accumulates", "zero3-fp16"])
def test_each_rank_has_its_own_losses_before_any_scaling(scenarios, name):
    losses = [rank.losses for rank in ranks(scenarios.trace(name))]
    assert losses == [run["plain"]["losses"] for run in scenarios.runs(name)]
    assert losses[0] != losses[1]


@pytest.mark.parametrize(
    "name", [*ENGINES, "ddp-compiled", "ddp-of-compiled", "fsdp2-checkpointed", "fsdp2-found", "zero3-found"]
)
def test_every_weight_has_its_users_name_its_whole_shape_and_a_gradient(scenarios, name):
    trace = scenarios.trace(name)
    for rank in ranks(trace):
        assert (rank.engine.name, rank.engine.world_size) == (name.partition("-")[0], 2)
        assert {p.name: p.shape for p in rank.params.values()} == {n: p.shape for n, p in Net().named_parameters()}
        assert {(param.grad, param.optimizers) for param in rank.params.values()} == {("ok", (0,))}
        assert {call.module for call in rank.calls} == {name for name, _ in Net().named_modules()} - {"blocks"}
        assert rank.environment.model_class == rank.calls[0].kind == rank.modules[""] == "Net"
        assert [event.kind for event in rank.events].count("update") == 2
    assert all(param.changed > 0.9 for param in trace.params.values())
    assert {tuple(param.state_dtypes.values()) for param in trace.params.values()} == {("fp32", "fp32")}


@pytest.mark.parametrize("name", [*ENGINES, "zero0-fp16"])
def test_a_first_gradient_has_the_norm_that_plain_autograd_gives(scenarios, name):
    for index, rank in enumerate(ranks(scenarios.trace(name))):
        model = Net()
        model(batch(index, 0)).backward()
        for key, weight in model.named_parameters():
            assert rank.params[key].arrivals[0].norm == pytest.approx(weight.grad.norm().item(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("ddp", "fp32 fp32 fp32 fp32"),
        ("ddp-compressed", "fp32 fp32 fp16 fp32"),
        ("fsdp2", "fp32 bf16 fp32 fp32"),
        ("zero1", "bf16 bf16 bf16 fp32"),
        ("zero2-fp16", "fp16 fp16 fp16 fp32"),
        ("zero3", "bf16 bf16 bf16 fp32"),
        ("trainer-ddp", "fp32 bf16 fp32 fp32"),
        ("trainer-fsdp2", "fp32 bf16 bf16 fp32"),
        ("trainer-zero3", "bf16 bf16 bf16 fp32"),
    ],
)
def test_a_weight_shows_its_four_dtypes(scenarios, name, dtypes):
    key = "model.layers.1.mlp.up_proj.weight" if name.startswith("trainer") else "blocks.1.up.weight"
    param = scenarios.trace(name).params[key]
    assert param.engine_dtypes == dict(zip(("rest", "compute", "reduce", "master"), dtypes.split(), strict=True))
    assert param.dtype == param.engine_dtypes["rest"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_frozen_weight_has_no_reduction_or_master(scenarios, engine):
    param = scenarios.trace(f"{engine}-frozen").params["blocks.0.up.weight"]
    assert (param.grad, list(param.engine_dtypes)) == ("frozen", ["rest", "compute"])


@pytest.mark.parametrize("name", [*(f"{engine}-unused" for engine in ENGINES), "zero3-born-sharded"])
def test_a_planted_unused_layer_is_named(scenarios, name):
    trace = scenarios.trace(name)
    assert [finding.rule for finding in trace.findings] == ["unused-parameter"]
    assert trace.findings[0].where == ("spare.weight", "spare.bias")
    for rank in ranks(trace):
        assert [key for key, param in rank.params.items() if param.grad != "ok"] == ["spare.weight", "spare.bias"]


def test_ddps_second_step_error_is_predicted_from_the_first_and_then_explained(scenarios):
    predicted, crashed = scenarios.trace("ddp-unused"), scenarios.trace("ddp-unused-step-2")
    assert predicted.error is None
    assert "will raise on the next step" in predicted.findings[0].message
    assert "Expected to have finished reduction" in crashed.error.message
    assert faults(predicted) == faults(crashed) == [("unused-parameter", "error")]


def test_no_error_is_predicted_for_a_static_graph(scenarios):
    trace = scenarios.trace("ddp-static-graph")
    assert (trace.error, faults(trace)) == (None, [("unused-parameter", "warning")])


@pytest.mark.parametrize(
    ("name", "rule", "culprit"),
    [
        ("fsdp2-mixed", "fsdp-mixed-dtypes", "blocks.1.norm.weight"),
        ("recipe-fsdp2-mixed", "fsdp-mixed-dtypes", "input_layernorm.modules_to_save"),
        ("fsdp2-never-cleared", "gradients-never-cleared", "embed.weight"),
        ("fsdp2-crash", "layer-dtype-mismatch", "blocks.1.up"),
        ("zero3-crash", "layer-dtype-mismatch", "blocks.1.up"),
        ("zero1-left-out", "param-not-in-optimizer", "blocks.1.down.weight"),
        ("zero3-old-quantiser", "zero-quantised-weights-bf16", "embed.weight"),
        ("recipe-ddp-unscale", "fp16-params-with-grad-scaler", "lm_head"),
    ],
)
def test_a_fault_is_one_finding_for_all_ranks(scenarios, name, rule, culprit):
    trace = scenarios.trace(name)
    assert [found for found, _ in faults(trace)] == [rule]
    assert culprit in trace.findings[0].where[0]


def test_a_weight_that_the_old_quantiser_returns_is_bf16_at_rest_and_fp16_in_use(scenarios):
    param = scenarios.trace("zero3-old-quantiser").params["blocks.0.up.weight"]
    assert (param.dtype, param.engine_dtypes["compute"]) == ("bf16", "fp16")


def test_deepspeeds_skipped_steps_are_skips(scenarios):
    kinds = [event.kind for event in scenarios.trace("zero3-fp16").events if event.kind in ("skip", "update")]
    assert (kinds[0], kinds[-1], len(kinds)) == ("skip", "update", 9)


@pytest.mark.parametrize("engine", ENGINES)
def test_tracing_detaches_after_whole_engine_steps(scenarios, engine):
    trace = scenarios.trace(f"{engine}-detaches")
    assert (trace.detached, len(trace.losses), list(trace.params)) == (True, 1, NAMES)


@pytest.mark.parametrize("name", ["fsdp1", "pipeline"])
def test_an_engine_that_cant_be_followed_says_so_and_calls_nothing_missing(scenarios, name):
    trace = scenarios.trace(name)
    assert "Not supported" in str(trace)
    assert all(param.grad != "missing" for rank in ranks(trace) for param in rank.params.values())


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_the_trainers_engine_is_found_inside_the_trace(scenarios, engine):
    trace = scenarios.trace(f"trainer-{engine}")
    assert trace.engine.name == engine
    assert [event.kind for event in trace.events if event.kind in ("backward", "update")] == [
        *("backward", "backward", "update") * 2
    ]
    assert {param.grad for param in trace.params.values()} == {"ok"}
    assert all(name.startswith("model.") and "wrapped" not in name for name in trace.params)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp2-lora", "zero2", "zero3", "zero3-quantised"])
def test_a_recipe_trains_under_its_engine(scenarios, name):
    trace = scenarios.trace(f"recipe-{name}")
    assert (trace.error, faults(trace), trace.engine.name) == (None, [], name.partition("-")[0])
    assert any(param.changed for param in trace.params.values())
    assert any("stand-in" in note for note in trace.notes) == name.endswith("quantised")


@pytest.mark.parametrize("name", ["ddp-unscale", "fsdp2", "fsdp2-lora", "zero2", "zero3"])
def test_a_recipes_plain_script_gives_the_same_losses(scenarios, name):
    for run in scenarios.runs(f"recipe-{name}"):
        assert run["traced"]
        assert run["plain"] == pytest.approx(run["traced"], rel=1e-3)  # it follows the CPU's own rules


@pytest.mark.parametrize("name", ["fsdp2-lora", "zero2", "zero3", "zero3-quantised"])
def test_the_estimate_for_a_rank_is_what_a_real_rank_holds(scenarios, name):
    trace = scenarios.trace(f"recipe-{name}")
    estimated = ds.estimate(trace.recipe)
    for part in ("weights", "optimizer"):
        held = [sum(getattr(memory, part).values()) for memory in (estimated, trace.memory)]
        assert held[0] == pytest.approx(held[1], rel=0.02)


def test_the_report_shows_where_ranks_differ(scenarios):
    trace = scenarios.trace("ddp-finds-unused")
    assert [(finding.rule, finding.severity) for finding in trace.findings] == [("ranks-disagree", "info")]
    for report in (str(trace), trace.to_html()):
        assert "optional.weight" in report
        assert "rank 1: no gradient" in report
