"""What can be checked of repo2docker's conventions without Docker."""

import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

BINDER = Path(__file__).parents[2] / "binder"
PROJECT = metadata.metadata("dtypescope")


def test_only_names_that_repo2docker_reads():
    assert {path.name for path in BINDER.iterdir()} == {"environment.yml", "postBuild", "start"}
    assert not (BINDER.parent / ".binder").exists()  # repo2docker refuses to choose between the two


def test_the_environment_satisfies_the_project_with_cpu_torch():
    environment = yaml.safe_load((BINDER / "environment.yml").read_text())
    versions = dict(spec.partition("=")[::2] for spec in environment["dependencies"])
    torch = next(need for need in map(Requirement, PROJECT.get_all("Requires-Dist")) if need.name == "torch")
    assert environment["channels"] == ["conda-forge"]
    assert versions["python"] in SpecifierSet(PROJECT["Requires-Python"])
    assert versions["pytorch-cpu"] in torch.specifier  # or else pip would replace it with a CUDA build


@pytest.mark.parametrize("name", ["postBuild", "start"])
def test_scripts_are_executable_bash(name):
    assert os.access(BINDER / name, os.X_OK)
    assert (BINDER / name).read_bytes().startswith(b"#!/bin/bash\n")
    subprocess.run(["bash", "-n", BINDER / name], check=True)


def test_post_build_installs_this_folder_with_extras_that_exist():
    extras = re.search(r'pip install .*"\.\[(.*)\]"', (BINDER / "postBuild").read_text())[1].split(",")
    assert "lab" in extras
    assert set(extras) <= set(PROJECT.get_all("Provides-Extra"))


def test_start_hands_over_to_binders_command():
    command = [BINDER / "start", "bash", "-c", 'echo "$OMP_NUM_THREADS $0"', "two words"]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, check=True)
    assert done.stdout == "1 two words\n"
