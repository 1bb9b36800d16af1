"""Passes on a job's output, with Trainshed's own words about it in their place."""

import re
from collections.abc import Callable
from typing import BinaryIO

from trainshed.records import JobStatus, Update

# Controls, the line and paragraph separators, and what reorders the text that a terminal shows.
_STEERING = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _STEERING.sub(lambda m: "".join(f"\\x{byte:02x}" for byte in m[0].encode()), text)


def own_words(message: str) -> str:
    """Whole lines. They may quote a job, which must not get to steer the terminal through them."""
    return "".join(f"trainshed: {printable(line)}\n" for line in message.split("\n") if line)


class Console:
    """The job's bytes go out untouched. Our words go to stderr, on lines of their own."""

    def __init__(self, stdout: BinaryIO, stderr: BinaryIO) -> None:
        self._files = {"stdout": stdout, "stderr": stderr}
        self._share_a_screen = stdout.isatty() and stderr.isatty()
        self._mid_line = False
        # Whether the terminal is raw, so that a new line does not start at the left by itself.
        self.is_raw: Callable[[], bool] = lambda: False

    def write(self, stream: str, data: bytes) -> None:
        if data and (stream == "stderr" or self._share_a_screen):
            self._mid_line = not data.endswith(b"\n")
        file = self._files[stream]
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) or 0 :]
        file.flush()

    def say(self, message: str) -> None:
        if lines := own_words(message):
            text = b"\n" * self._mid_line + lines.encode(errors="backslashreplace")
            is_raw = self.is_raw() and self._files["stderr"].isatty()
            self.write("stderr", text.replace(b"\n", b"\r\n") if is_raw else text)


class Narrator:
    """Says what the job waits for, and why each attempt failed."""

    def __init__(self, console: Console, first_attempt: int = 0) -> None:
        self._console = console
        self._reported_attempts = max(0, first_attempt - 1)
        self._shown_wait = ""

    def show(self, update: Update) -> None:
        job, position = update.status, update.next
        # At the very start of an attempt's log, the chunks can only be the end of an earlier one.
        self._report_attempts_below(job, position.attempt - (position.offset == 0))
        if not job.wait_reason:
            # An attempt that fails while it is prepared goes straight on to delivering.
            runs = job.state == "running" and job.attempts[-1].phase != "delivering"
            if self._shown_wait and runs:
                self._console.say(f"job {job.id}: running")
            self._shown_wait = ""
        for chunk in update.chunks:
            if chunk.stream == "notice":
                self._console.say(chunk.data.decode(errors="replace"))
            else:
                self._console.write(chunk.stream, chunk.data)
        self._report_attempts_below(job, position.attempt)
        if job.wait_reason:
            self._report_waiting(job)

    def finish(self, job: JobStatus) -> None:
        self._report_attempts_below(job, len(job.attempts) + 1)
        last = job.last_attempt
        explained = last and last.summary and last.summary[:-1] in job.summary
        if job.state != "succeeded" and not explained:
            verb = "was cancelled" if job.state == "cancelled" else "failed"
            self._console.say(f"job {job.id} {verb}: {job.summary}")

    def _report_attempts_below(self, job: JobStatus, number: int) -> None:
        for attempt in job.attempts[self._reported_attempts : max(0, number - 1)]:
            if not attempt.ended:
                return
            self._reported_attempts += 1
            if attempt.cause != "none":
                self._console.say(
                    f"job {job.id}, attempt {attempt.number}: {attempt.cause}: {attempt.summary}\n"
                    f"{attempt.advice}\n{attempt.recovery}"
                )

    def _report_waiting(self, job: JobStatus) -> None:
        # The wait comes after every ended attempt, whose output may still be on its way.
        if self._reported_attempts < len(job.attempts) - (job.state != "queued"):
            return
        # Free memory changes all the time, and a reason is not worth repeating for that alone.
        gist = re.sub(r"[0-9.]", "", job.wait_reason)
        if gist != self._shown_wait:
            self._shown_wait = gist
            self._console.say(f"job {job.id}: {job.wait_reason}")
