import copy
import dataclasses

import pytest

import dtypescope as ds


def test_a_recipe_is_a_frozen_tidy_printable_value():
    recipe = ds.Recipe("gpt2", modules_to_save=["wte"], hardware="t4", lr=1)
    assert repr(recipe) == "Recipe(model='gpt2', modules_to_save=('wte',), lr=1.0, hardware='T4')"
    assert recipe.replace(amp="bf16").replace(amp="off") == copy.deepcopy(recipe) == recipe
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.amp = "bf16"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"load_dtpye": "fp16"}, "Did you mean 'load_dtype'"),
        ({"load_dtype": "float16"}, "Did you mean 'fp16'"),
        ({"amp": True}, "The choices are: off, fp16, bf16"),
        ({"lora": "yes"}, "lora must be True or False"),
        ({"steps": 0}, "at least 1"),
        ({"lr": float("nan")}, "finite number"),
        ({"modules_to_save": [3]}, "non-empty strings"),
        ({"model": ""}, "a Hub id"),
    ],
)
def test_bad_settings_are_named(settings, complaint):
    for make in (ds.Recipe, ds.Recipe().replace):
        with pytest.raises(ValueError, match=complaint):
            make(**settings)
