"""What the client raises."""

# ruff: noqa: N818  Each is named for what happened, as JobFailed is.

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path

    from trainshed.records import JobStatus

# What a command exits with after one of these, as `timeout`, `env` and `docker run` do.
EXIT_OWN_FAILURE = 125


class TrainshedError(Exception):
    """The base of every error here."""


class InvalidOption(TrainshedError, ValueError):
    """An option, a flag or an address cannot be used. Nothing was submitted."""


class Unsupported(TrainshedError, ValueError):
    """The built-in trainer lacks something that the model or the call uses. Nothing changed."""


class PythonMismatch(TrainshedError):
    """The job's Python cannot run what this one would send it. Nothing was submitted."""


class ContentChanged(TrainshedError):
    """A file or an array changed while it was being sent. Nothing was submitted."""


class ServerUnavailable(TrainshedError, ConnectionError):
    """The server cannot be reached or started."""


class ServerError(TrainshedError):
    """The server refused a request. `code` is the gRPC status, such as "FAILED_PRECONDITION"."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


class NotFound(ServerError, LookupError):
    """There is no such job, or no longer."""


class FetchIncomplete(TrainshedError):
    """A fetch copied `paths`, but could not read the `missing` files or kept the `edited` ones."""

    def __init__(self, paths: list[Path], missing: list[str], edited: list[str]) -> None:
        self.paths, self.missing, self.edited = paths, missing, edited
        lines = [f"left behind: {line}" for line in missing]
        lines += [
            f"not replaced, as it was edited since the submit: {path}" for path in edited[:10]
        ]
        if edited:
            lines.append("to get those, fetch into another folder, or ask to overwrite them")
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths, self.missing, self.edited)


class ChannelError(TrainshedError):
    """A channel to a job cannot carry any more."""


class ChannelBroken(ChannelError):
    """The attempt ended, or the connection was lost. Another channel may work."""


class ChannelClosed(ChannelError):
    """This end was closed, or the job closed its end before a send."""


class JobEnded(ChannelError):
    """The job has ended, so no channel will reach it again."""


class RemoteTraceback(TrainshedError):
    """Holds the traceback that a job printed, as the cause of the exception that it raised."""


class JobFailed(TrainshedError):
    """A job failed or was cancelled. If its function raised, `__cause__` is that exception."""

    def __init__(self, status: JobStatus) -> None:
        self.status = status
        self.job_id = status.id
        self.cause = status.cause
        self.summary = status.summary
        last = status.last_attempt
        # A job that is cancelled between attempts did not end of its last crash.
        self.advice = last.advice if last and last.cause == self.cause else ""
        self.evidence = last.evidence if last and last.cause == self.cause else ()
        verb = "was cancelled" if status.state == "cancelled" else f"failed ({self.cause})"
        super().__init__(f"job {status.id} {verb}: {self.summary}\n{self.advice}".rstrip())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status,)
