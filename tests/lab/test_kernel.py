"""The Lab in a real IPython kernel, with no browser."""

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow
VIEW = "application/vnd.jupyter.widget-view+json"
PATIENCE = 120


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(startup_timeout=PATIENCE)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def execute(client, code, subshell=None):
    """The messages that the kernel publishes while it runs a cell."""
    request = client.session.msg("execute_request", {"code": code, "silent": False, "store_history": True})
    request["header"]["subshell_id"] = subshell
    client.shell_channel.send(request)
    while True:
        message = client.get_iopub_msg(timeout=PATIENCE)
        assert message["msg_type"] != "error", message["content"]
        if message["content"].get("execution_state") != "idle":
            yield message
        elif message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
            return


@pytest.mark.parametrize(
    ("cells", "views"),
    [
        (["lab = ds.Lab()"], [1]),
        (["ds.Lab()"], [1]),
        (["lab = ds.Lab()\nlab", "lab"], [1, 1]),
        (["lab = ds.Lab(show=False)", "lab"], [0, 1]),
    ],
)
def test_a_lab_shows_itself_once_per_cell(kernel, cells, views):
    _, client = kernel
    shown = [list(execute(client, f"import dtypescope as ds\n{cell}")) for cell in cells]
    assert [sum(VIEW in message["content"].get("data", {}) for message in cell) for cell in shown] == views


def test_the_stop_button_reaches_a_callback_that_came_through_a_subshell(kernel):
    manager, client = kernel
    features = client.kernel_info(reply=True, timeout=PATIENCE)["content"].get("supported_features", ())
    subshell = None
    if "kernel subshells" in features:  # ipykernel 6 has none, and its callbacks are interruptible as they are
        client.control_channel.send(client.session.msg("create_subshell_request", {}))
        subshell = client.get_control_msg(timeout=PATIENCE)["content"]["subshell_id"]
    code = (
        "import time; from dtypescope.lab.status import Status; status = Status(print)\n"
        "status.guard(lambda: (status.progress('Waiting'), time.sleep(60)))()\n"
        "assert 'Interrupted' in status.widget.children[0].value"
    )
    for message in execute(client, code, subshell):
        if message["msg_type"] == "comm_msg" and "Waiting" in str(message["content"]):
            manager.interrupt_kernel()
