"""Runs training as jobs on a Trainshed server, where a crash hurts nobody.

client = trainshed.connect()
job = client.submit(train, args=(x, y), memory="4GiB")
job.result()
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainshed import checkpoint
from trainshed.errors import (
    ChannelBroken,
    ChannelClosed,
    ChannelError,
    ContentChanged,
    FetchIncomplete,
    InvalidOption,
    JobEnded,
    JobFailed,
    NotFound,
    PythonMismatch,
    RemoteTraceback,
    ServerError,
    ServerUnavailable,
    TrainshedError,
    Unsupported,
)
from trainshed.metrics import report

if TYPE_CHECKING:
    from trainshed.client import Client, connect
    from trainshed.executor import Executor
    from trainshed.fitting.entry import fit
    from trainshed.group import Group
    from trainshed.job import Job
    from trainshed.records import Attempt, GroupStatus, JobStatus

__version__ = "0.1.0"

__all__ = [
    "Attempt",
    "ChannelBroken",
    "ChannelClosed",
    "ChannelError",
    "Client",
    "ContentChanged",
    "Executor",
    "FetchIncomplete",
    "Group",
    "GroupStatus",
    "InvalidOption",
    "Job",
    "JobEnded",
    "JobFailed",
    "JobStatus",
    "NotFound",
    "PythonMismatch",
    "RemoteTraceback",
    "ServerError",
    "ServerUnavailable",
    "TrainshedError",
    "Unsupported",
    "checkpoint",
    "connect",
    "fit",
    "report",
]

# This package also runs inside jobs, whose Python may have neither gRPC nor Keras.
_LAZY_NAMES = {
    "Attempt": "records",
    "Client": "client",
    "Executor": "executor",
    "Group": "group",
    "GroupStatus": "records",
    "Job": "job",
    "JobStatus": "records",
    "connect": "client",
    "fit": "fitting.entry",
}
_LAZY_MODULES = ("joblib", "keras", "options", "state", "view")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
        if name in _LAZY_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext trainshed`."""
    importlib.import_module("trainshed.magic").load_ipython_extension(shell)
