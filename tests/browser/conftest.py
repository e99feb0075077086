"""Real JupyterLab on loopback, driven by the Chromium on PATH."""

import pytest

from tests.browser.jupyter import Notebook, chromium, jupyter_lab


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def notebook(server, browser):
    opened = Notebook(server, browser.new_page(viewport={"width": 1400, "height": 1400}))
    yield opened
    opened.close()
