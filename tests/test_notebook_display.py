"""In a real kernel: the report appears by itself, the exception still propagates, and the magic works."""

import nbformat
import pytest
from nbclient import NotebookClient

CELLS = {
    "setup": "import torch, dtypescope as ds\nmodel = torch.nn.Linear(2, 2)",
    "block": "with ds.trace(model) as t:\n    model(torch.ones(2)).sum().backward()",
    "crash": "with ds.trace(model) as t:\n    model(torch.ones(1, 2).double())",
    "magic": "%%dtypescope model --to mine\nx = torch.ones(1, 2).double()\nmodel(x)",
    "read": "print(mine.findings[0].rule, mine.findings[0].source, x.dtype)",
    "found": "%%dtypescope\nfresh = torch.nn.Linear(3, 3)\nfresh(torch.ones(3)).sum().backward()",
    "default": "print(_trace.params['weight'].shape)",
    "misspelt": "%%dtypescope modle\npass",
}


@pytest.fixture(scope="module")
def outputs():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()])
    NotebookClient(notebook, allow_errors=True).execute()
    return dict(zip(CELLS, (cell.outputs for cell in notebook.cells), strict=True))


def test_reports_exceptions_and_the_magic(outputs):
    assert [output.output_type for output in outputs["block"]] == ["display_data"]
    for name in ("crash", "magic"):
        report, error = outputs[name]
        assert "The batch is fp64" in report.data["text/html"]
        assert error.ename == "RuntimeError"
    assert outputs["read"][0].text == "input-dtype-mismatch Cell In[4]:3 torch.float64\n"
    assert outputs["default"][0].text == "(3, 3)\n"
    assert "There is no modle yet" in str(outputs["misspelt"])
