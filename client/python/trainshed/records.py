"""What the server says about jobs and itself. The fields are those of `trainshed --json`."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Stream = Literal["stdout", "stderr", "notice", "metrics"]


@dataclass(frozen=True)
class DeviceUse:
    """An attempt's share of one GPU."""

    id: str
    budget_bytes: int
    peak_bytes: int
    budget_source: str
    used_bytes: int
    kind: str


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


@dataclass(frozen=True)
class Progress:
    """How far the training has got, by the job's metrics, TensorBoard files and progress bars."""

    step: int | None
    total_steps: int | None
    epoch: int | None
    total_epochs: int | None
    loss: float | None
    # In seconds. With `epoch_only` it is that of the present epoch.
    time_left: float | None
    epoch_only: bool
    metrics: tuple[Metric, ...]


@dataclass(frozen=True)
class Rank:
    """The part of an attempt that runs on one of several nodes."""

    rank: int
    node: str
    host_bytes: int
    peak_host_bytes: int
    peak_gpu_bytes: int
    cause: str
    summary: str


@dataclass(frozen=True)
class Attempt:
    """One run of a job's command. `cause` is "none" while it is alive, and after a success."""

    number: int
    cause: str
    summary: str
    advice: str
    evidence: tuple[str, ...]
    recovery: str
    host_budget_bytes: int
    host_budget_source: str
    host_bytes: int
    peak_host_bytes: int
    devices: tuple[DeviceUse, ...]
    start_time: datetime | None
    end_time: datetime | None
    run_time: float | None
    exit_code: int | None
    signal: int | None
    made_progress: bool
    microbatch: int
    placement: str
    node: str
    resumed: bool = False
    warnings: tuple[str, ...] = ()
    kept_file_count: int = 0
    kept_bytes: int = 0
    # While it is alive: "preparing", "running", "suspended" or "delivering".
    phase: str = "unspecified"
    progress: Progress | None = None
    input_bytes: int = 0
    parked_bytes: int = 0
    park_obstacle: str = ""
    threads: int = 0
    # For a job on several nodes, whose memory above is that of the fullest.
    ranks: tuple[Rank, ...] = ()
    failed_rank: int | None = None

    @property
    def ended(self) -> bool:
        return self.end_time is not None


@dataclass(frozen=True)
class Results:
    manifest: str
    file_count: int
    total_bytes: int
    fetched: bool
    left_behind: tuple[str, ...]
    unstored_count: int = 0


@dataclass(frozen=True)
class Checkout:
    """The Git commit that a job was submitted from, and the first 20 files that differed."""

    commit: str
    branch: str
    changed: tuple[str, ...]
    changed_count: int


@dataclass(frozen=True)
class JobFile:
    """One line of `Job.ls`."""

    path: str
    size_bytes: int
    modify_time: datetime
    being_written: bool


@dataclass(frozen=True)
class JobStatus:
    """A job at one moment."""

    id: str
    name: str
    owner: str
    state: State
    wait_reason: str
    attempts: tuple[Attempt, ...]
    summary: str
    command: tuple[str, ...]
    submit_time: datetime | None
    end_time: datetime | None
    results: Results | None
    checkout: Checkout | None = None
    has_terminal: bool = False
    # For a job with `notify`: "pending", "sent", or why it could not be sent.
    notification: str = ""
    suspended: bool = False
    nodes: int = 1
    # The built-in trainer has yet to check its files.
    unplanned: bool = False
    # For a run of a sweep: its group's ID, which point it is, and its value of each parameter.
    group: str = ""
    point: int = 0
    parameters: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")

    @property
    def last_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def progress(self) -> Progress | None:
        """That of the latest attempt which has shown any."""
        return next((each.progress for each in reversed(self.attempts) if each.progress), None)

    def metric(self, name: str) -> float | None:
        """The last value that the job has shown of a metric."""
        if not (progress := self.progress):
            return None
        if name == "loss" and progress.loss is not None:
            return progress.loss
        return next((each.value for each in progress.metrics if each.name == name), None)

    @property
    def cause(self) -> str:
        """Why the job ended, or "none" if it is alive or has succeeded."""
        if self.state == "cancelled":
            return "cancelled"
        return self.attempts[-1].cause if self.state == "failed" and self.attempts else "none"

    @property
    def exit_status(self) -> int:
        """What `trainshed run` exits with for a job that has ended like this."""
        if self.state == "succeeded":
            return 0
        last = self.last_attempt
        # Cancelled while it waited for a retry: the earlier crash is not how the job ended.
        if last and last.cause == self.cause:
            if last.signal:
                return 128 + last.signal
            if last.exit_code:
                return last.exit_code
        return 128 + signal.SIGTERM if self.cause in ("cancelled", "timeout") else 1


@dataclass(frozen=True)
class GroupStatus:
    """A sweep at one moment. The five counts are of its runs."""

    id: str
    name: str
    owner: str
    state: State
    command: tuple[str, ...]
    parameters: tuple[str, ...]
    max_parallel: int
    submit_time: datetime | None
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    summary: str

    @property
    def ended(self) -> bool:
        return not self.queued and not self.running


@dataclass(frozen=True)
class LogPosition:
    """A place in a job's log. Attempt 0 is the first; an offset is 0 or one from an `Update`."""

    attempt: int = 0
    offset: int = 0
    skip_bytes: int = 0


@dataclass(frozen=True)
class LogChunk:
    stream: Stream
    data: bytes


@dataclass(frozen=True)
class Update:
    """One step in following a job. The log of each attempt below `next.attempt` has been sent."""

    status: JobStatus
    # Whether `status` is new with this update.
    changed: bool
    chunks: tuple[LogChunk, ...]
    next: LogPosition


@dataclass(frozen=True)
class Holder:
    pid: int
    name: str
    held_bytes: int | None


@dataclass(frozen=True)
class Tenant:
    job_id: str
    budget_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class Device:
    """The host's memory, or a GPU's. None is a figure that the driver does not give."""

    id: str
    kind: str
    total_bytes: int | None
    headroom_bytes: int
    others_bytes: int | None
    offered_bytes: int
    budgeted_bytes: int
    used_bytes: int
    holders: tuple[Holder, ...]
    tenants: tuple[Tenant, ...]
    model: str
    display: bool
    utilization_percent: int | None
    out_of_service: str
    use_unknown: bool


@dataclass(frozen=True)
class NamedPath:
    name: str
    path: str


@dataclass(frozen=True)
class ServerInfo:
    pid: int
    version: str
    home: str
    start_time: datetime | None
    draining: bool
    queued_jobs: int
    running_jobs: int
    cpus: int
    host_memory_bytes: int
    user: str
    admin: bool
    address: str
    executor: str
    # What the operator has named for jobs to pick. The first Python is the default.
    pythons: tuple[NamedPath, ...]
    data_folders: tuple[NamedPath, ...]
