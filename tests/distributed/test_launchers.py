"""`dtypescope run` on an unmodified script, under the three launchers."""

import json
import socket
from pathlib import Path

import pytest

import dtypescope as ds
from tests.distributed.launching import run, torchrun

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("train.py")


def traced(folder, *arguments):
    return "dtypescope", "run", "--steps", "2", "--out", folder, SCRIPT, *arguments


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_healthy(folder, engine, code, output):
    assert code == 0, output
    trace = ds.load(folder)
    assert (trace.engine.name, len(trace.other_ranks), len(trace.losses), trace.findings) == (engine, 1, 2, [])
    assert output.count("The ranks agree") == 1


def test_accelerate_launch(tmp_path):
    options = ("--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}")
    result = run("-m", "accelerate.commands.launch", *options, "-m", *traced(tmp_path, "fsdp2"))
    assert_healthy(tmp_path, "fsdp2", *result)


def test_deepspeed(tmp_path):
    options = ("--num_gpus=2", f"--master_port={free_port()}", f"--hostfile={tmp_path / 'none'}")
    result = run("-m", "deepspeed.launcher.runner", *options, "--module", *traced(tmp_path, "zero3"))
    assert_healthy(tmp_path, "zero3", *result)


def test_a_rank_that_crashes_and_one_that_torchrun_then_terminates_both_leave_traces(tmp_path):
    code, output = torchrun("-m", *traced(tmp_path, "ddp", "--fault=crash"))
    trace = ds.load(tmp_path)
    assert code != 0
    assert (trace.engine.rank, trace.other_ranks[0].error.type) == (1, "Terminated"), output
    assert len(trace.other_ranks[0].losses) == 1
    assert "terminated at tests/distributed/train.py:" in str(trace)
    assert [finding.rule for finding in trace.findings] == ["layer-dtype-mismatch"]


def test_a_layer_that_only_one_rank_runs_is_the_cause_of_both_ranks_errors(tmp_path):
    torchrun("-m", *traced(tmp_path, "ddp", "--fault=branch"))
    trace = ds.load(tmp_path)
    assert all(rank.error for rank in (trace, *trace.other_ranks))
    assert [(f.rule, set(f.where)) for f in trace.findings] == [
        ("ranks-disagree", {"optional.weight", "optional.bias"})
    ]
    code, output = run("-m", "dtypescope", "show", "--json", tmp_path)
    assert (code, json.loads(output)["findings"][0]["rule"]) == (1, "ranks-disagree")
