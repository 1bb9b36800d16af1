"""Drives a kernel through real jupyter_client, as a front end would."""

import contextlib
import queue
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

PACKAGE_HOME = Path(__file__).resolve().parents[3] / "client/python"
TIMEOUT = 180.0
SEGFAULT = "import ctypes; ctypes.string_at(0)"


def jupyter_environment(shed):
    """The user's environment, with Jupyter's and IPython's folders beside the state folder."""
    folder = shed.home.parent
    return shed.env | {
        "JUPYTER_DATA_DIR": str(folder / "jupyter"),
        "JUPYTER_CONFIG_DIR": str(folder / "jupyter-config"),
        "JUPYTER_RUNTIME_DIR": str(folder / "jupyter-runtime"),
        "IPYTHONDIR": str(folder / "ipython"),
    }


def install_kernel(shed, *flags, check=True):
    return subprocess.run(
        [sys.executable, "-m", "trainshed", "install-kernel", *map(str, flags)],
        env=jupyter_environment(shed) | {"PYTHONPATH": str(PACKAGE_HOME)},
        capture_output=True,
        text=True,
        check=check,
    )


@dataclass
class Cell:
    """A request, and all that has come of it."""

    reply: dict | None = None
    messages: list = field(default_factory=list)

    def contents(self, type_):
        return [message["content"] for message in self.messages if message["msg_type"] == type_]

    def stream(self, name):
        return "".join(part["text"] for part in self.contents("stream") if part["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def statuses(self):
        return [content["execution_state"] for content in self.contents("status")]

    @property
    def value(self):
        assert self.reply["status"] == "ok", f"{self.reply}\n{self.stderr}"
        (result,) = self.contents("execute_result")
        return result["data"]["text/plain"]

    @property
    def error(self):
        assert self.reply["status"] == "error", self.reply
        (error,) = self.contents("error")
        return f"{error['ename']}: {error['evalue']}"

    @property
    def recovery(self):
        """The report of a recovery: under the cell that died, and repeated for the next."""
        updates = self.contents("update_display_data")
        return updates[-1]["data"]["text/plain"] if updates else ""


class Notebook:
    def __init__(self, shed, kernel_name="trainshed", **options):
        self.shed = shed
        specs = KernelSpecManager(kernel_dirs=[str(shed.home.parent / "jupyter/kernels")])
        self.manager = KernelManager(kernel_name=kernel_name, kernel_spec_manager=specs, **options)
        self.manager.start_kernel(env=jupyter_environment(shed), cwd=str(shed.workdir))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        self.published = []
        self._cells = {}

    @property
    def pid(self):
        assert self.manager.is_alive()
        return self.manager.provisioner.pid

    @property
    def job_id(self):
        return self.shed.json("list")[0]["id"]

    def track(self, message_id):
        self._cells[message_id] = Cell()
        return self._cells[message_id]

    def start(self, code, **options):
        return self.track(self.client.execute(textwrap.dedent(code).strip(), **options))

    def finish(self, cell):
        self.wait_until(lambda: "idle" in cell.statuses)
        while cell.reply is None:
            reply = self.client.get_shell_msg(timeout=TIMEOUT)
            if answered := self._cells.get(reply["parent_header"]["msg_id"]):
                assert answered.reply is None, "a request was answered twice"
                answered.reply = reply["content"]
        assert cell.statuses == ["busy", "idle"]
        return cell

    def run(self, code, **options):
        return self.finish(self.start(code, **options))

    def ok(self, code):
        cell = self.run(code)
        assert cell.reply["status"] == "ok", "\n".join(cell.reply.get("traceback", []))
        return cell

    def ask(self, message_id):
        return self.finish(self.track(message_id)).reply

    def send(self, type_, content, buffers=(), **header):
        """Sends any message on the shell channel."""
        message = self.client.session.msg(type_, content)
        message["header"].update(header)
        self.client.session.send(self.client.shell_channel.socket, message, buffers=list(buffers))
        return self.track(message["header"]["msg_id"])

    def control(self, type_, content):
        message = self.client.session.msg(type_, content)
        self.client.control_channel.send(message)
        reply = self.client.get_control_msg(timeout=TIMEOUT)
        assert reply["parent_header"]["msg_id"] == message["header"]["msg_id"]
        return reply["content"]

    def wait_until(self, condition):
        """Reads IOPub until `condition` holds."""
        deadline = time.monotonic() + TIMEOUT
        while not (outcome := condition()):
            assert time.monotonic() < deadline, self.published[-10:]
            with contextlib.suppress(queue.Empty):
                message = self.client.get_iopub_msg(timeout=0.2)
                self.published.append(message)
                if cell := self._cells.get(message["parent_header"].get("msg_id")):
                    cell.messages.append(message)
                continue
            assert self.manager.is_alive(), "the proxy has exited"
        return outcome

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
