import base64
import re

import dtypescope as ds
from dtypescope.render import ranges
from dtypescope.runner import script
from tests.lab.screen import INCIDENT, UNSCALE


def download(screen):
    return base64.b64decode(re.search(r'href="data:[^,]*,([^"]*)"', screen.html)[1]).decode()


def test_gradients_can_be_searched_and_say_why_one_is_absent(open_lab):
    _, screen = open_lab(INCIDENT, run=True)
    assert "replaced by its modules_to_save copy" in screen.tab("Gradients")
    screen["Search"] = "layers.1 lora_A"
    assert re.findall(r"layers\.(\d)\.self_attn\.(\w)_proj\.lora_(\w)", screen.text) == [
        ("1", "q", "A"),
        ("1", "v", "A"),
    ]


def test_compare_follows_the_previous_run_or_the_pinned_one(open_lab):
    _, screen = open_lab(INCIDENT, run=True)
    assert "change a setting" in screen.tab("Compare")
    screen.press("Pin this run")
    screen["fp32 trainables"], screen["Checkpointing"] = True, "reentrant"
    assert "upcast_trainableFalseTrue" in screen.text
    assert "model.embed_tokensweightfp16fp32" in screen.text
    assert re.search(r"model\.layers\.1[<\d.]+%[<\d.]+%", screen.text)
    screen["Against"] = "the previous run"
    assert "checkpointingoffreentrant" in screen.text
    assert "upcast_trainable" not in screen.text


def test_one_run_alone_can_be_held_against_fp32(open_lab):
    _, screen = open_lab(ds.Recipe(amp="bf16"), run=True)
    screen.tab("Compare")
    screen.press("Measure gradient error")
    assert re.search(r"model\.layers\.0[\d.]+%", screen.text)


def test_a_sweep_cell_opens_its_run(open_lab):
    lab, screen = open_lab(INCIDENT)
    screen.tab("Sweep")
    screen["Down"] = screen["Across"].value
    screen.press("Run sweep")
    assert "two different settings" in screen.text
    screen["Down"], screen["Across"] = "lora", "upcast_trainable"
    screen.press("Run sweep")
    assert (len(screen.all("healthy")), len(screen.all("fp16-params-with-grad-scaler"))) == (2, 2)
    screen.all("fp16-params-with-grad-scaler")[0].click()
    assert lab.recipe == lab.trace.recipe == INCIDENT.replace(lora=False)
    assert (screen["LoRA"].value, UNSCALE in screen.text) == (False, True)


def test_the_code_is_the_script_of_the_run_in_sight(open_lab):
    _, screen = open_lab(INCIDENT, run=True)
    screen["Run on change"], screen["AMP"] = False, "off"
    assert script(INCIDENT) in screen.tab("Code")
    assert download(screen) == script(INCIDENT)


def test_what_is_shared_has_versions_and_no_training_text(open_lab):
    lab, screen = open_lab(INCIDENT.replace(text=["Notes on our patient"]), run=True)
    screen.tab("Share")
    assert lab.trace.to_markdown() in screen.text
    for shared in (download(screen), lab.trace.to_markdown()):
        assert UNSCALE in shared
        assert "T4" in shared
        assert f"peft {lab.trace.environment.versions['peft']}" in shared
        assert "patient" not in shared


def test_a_view_that_crashes_costs_only_itself(open_lab, monkeypatch):
    monkeypatch.setattr(ranges, "samples", lambda *_: 1 / 0)
    _, screen = open_lab(INCIDENT, run=True)
    assert "The Ranges view is missing" in screen.tab("Ranges")
    assert UNSCALE in screen.text
    assert "peak" in screen.tab("Memory")
