"""An ordinary ipykernel with the extension loaded, driven as a front end drives it."""

import re
from dataclasses import dataclass
from textwrap import dedent

from jupyter_client import KernelManager

from harness import TIMEOUT
from tests.python.state.fresh_python import ENVIRONMENT


def jupyter_environment(shed):
    folder = shed.workdir.parent
    names = ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    return shed.env | ENVIRONMENT | {name: str(folder / name.lower()) for name in names}


@dataclass
class Outcome:
    status: str
    messages: list

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def text(self, stream="stdout"):
        return "".join(each["text"] for each in self.of("stream") if each["name"] == stream)

    @property
    def value(self):
        return next((each["data"]["text/plain"] for each in self.of("execute_result")), None)

    @property
    def error(self):
        lines = (line for each in self.of("error") for line in each["traceback"])
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


class MagicNotebook:
    def __init__(self, shed, **variables):
        self.shed = shed
        self.manager = KernelManager(
            transport="ipc",
            ip=str(shed.workdir.parent / "k"),
            connection_file=str(shed.workdir.parent / "kernel.json"),
        )
        self.manager.start_kernel(env=jupyter_environment(shed) | variables, cwd=str(shed.workdir))
        self._client = self.manager.blocking_client()
        self._client.start_channels()
        self._client.wait_for_ready(TIMEOUT)
        self.run("%load_ext trainshed")

    def attempt(self, source, on_message=lambda message: None):
        messages = []

        def note(message):
            messages.append(message)
            on_message(message)

        reply = self._client.execute_interactive(
            dedent(source).lstrip("\n"), timeout=3 * TIMEOUT, output_hook=note, stop_on_error=False
        )
        return Outcome(reply["content"]["status"], messages)

    def run(self, source, **options):
        outcome = self.attempt(source, **options)
        assert outcome.status == "ok", f"{outcome.text('stderr')[-3000:]}\n{outcome.error}"
        return outcome

    def job(self, source, flags="", **options):
        return self.run(f"%%trainshed {flags}\n{dedent(source)}", **options)

    def failing_job(self, source, flags="", **options):
        outcome = self.attempt(f"%%trainshed {flags}\n{dedent(source)}", **options)
        assert outcome.status == "error"
        return outcome

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)
