"""The cell runs with real pip in an empty environment, on an empty package of our name."""

import os
import subprocess
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest

from tests.notebooks.refresh import NOTEBOOKS

CELLS = [next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code") for path in NOTEBOOKS]
BACKEND = """
import shutil
def build_wheel(folder, *settings):
    shutil.copy("{name}", folder)
    return "{name}"
"""


def make_wheel(folder, name, version):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "INSTALLED = True")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", f"{name}/__init__.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    return path


@pytest.fixture
def sources(tmp_path):
    """The clone has the package's name and lies beside the notebook, as it does after `git clone` on Colab."""
    clone = tmp_path / "dtypescope"
    clone.mkdir()
    wheel = make_wheel(clone, "dtypescope", "0.0")
    (clone / "backend.py").write_text(BACKEND.format(name=wheel.name))
    (clone / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    for command in ("init", "add --force .", "-c user.name=test -c user.email=test@example.com commit --message=all"):
        subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
    return {"wheel": str(wheel), "folder": clone.name, "git": f"git+{clone.as_uri()}", "bare git": clone.as_uri()}


@pytest.fixture
def kernel(tmp_path):
    """Runs the cell in one process of an environment that has only pip."""
    import pip

    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "pip").symlink_to(Path(pip.__file__).parent)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "tools"), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}

    def run(source, before="", after="import dtypescope; print(dtypescope.INSTALLED)"):
        code = "\n".join([before, CELLS[0].replace('SOURCE = ""', f"SOURCE = {source!r}"), after])
        python = tmp_path / "env" / "bin" / "python"
        return subprocess.run([python, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_every_notebook_starts_with_the_same_cell():
    assert set(CELLS) == {CELLS[0]}
    assert 'SOURCE = ""' in CELLS[0]


def test_it_does_nothing_when_the_package_is_there(capsys):
    namespace = {}
    cell = CELLS[0].replace('SOURCE = ""', 'SOURCE = "nowhere"')
    exec(cell, namespace)
    assert "pip" not in namespace
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("source", ["", "dtypescope", "missing/dtypescope.whl"])
def test_it_never_installs_by_name(kernel, source):
    assert "RuntimeError: Set SOURCE to dtypescope's git URL, wheel or folder" in kernel(source).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "folder", "git", "bare git"])
def test_it_installs_with_no_restart(kernel, sources, kind):
    done = kernel(sources[kind])
    assert done.stdout == "True\n", done.stderr


@pytest.mark.slow
def test_pips_complaint_is_shown(kernel, tmp_path):
    assert "Neither 'setup.py' nor 'pyproject.toml' found" in kernel(str(tmp_path / "tools")).stderr


@pytest.mark.slow
@pytest.mark.parametrize("on_colab", [True, False])
def test_torchao_is_removed_only_on_colab(kernel, sources, tmp_path, on_colab):
    torchao = str(make_wheel(tmp_path, "torchao", "0.10.0"))
    before = f"import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', '-q', 'install', {torchao!r}])"
    before += "; sys.modules['google.colab'] = sys" * on_colab
    done = kernel(sources["wheel"], before, "print(importlib.util.find_spec('torchao') is None)")
    assert done.stdout == f"{on_colab}\n", done.stderr
