"""Holds a soak's history against the promises of docs/architecture.md.

usage: python soak_checker.py HISTORY

It imports nothing of Trainshed's. What the server said counts only as a claim, to be checked
against what the jobs themselves noted, what the kernel showed, and which faults were caused.
"""

import collections
import dataclasses
import functools
import json
import mmap
import sys

MIB = 1 << 20
# What a job holds beside what it asked for: its own program, and a GPU's context.
OVERHEAD = {"host": 8 * MIB, "gpu": 256 * MIB}
# How long after a fault the server may still be acting on what it measured during it.
AFTERMATH = 5
ALREADY_RUNNING = 3
LIVE = ("queued", "running")
WORKER_KILLS = {"kill warden", "kill supervisor", "kill worker"}
NOTE_START = b'{"by":'
JOB_NOTE_START = NOTE_START + b'"job"'


@dataclasses.dataclass
class Attempt:
    """What the server said of it in the end, beside what is known without the server."""

    job: str
    number: int
    told: dict
    log: str
    # The job's own notes.
    notes: list
    faults: set
    options: dict

    def __str__(self):
        return f"attempt {self.job}.{self.number}"

    def noted(self, event, **fields):
        return [n for n in self.notes if n["event"] == event and fields.items() <= n.items()]

    def most(self, event, field):
        return max((note.get(field, 0) for note in self.noted(event)), default=0)

    def budget(self, memory):
        return self.told["host"] if memory == "host" else sum(self.told["gpus"].values())

    def passed_budget(self, memory):
        wanted = self.most("wants", memory)
        return wanted > 0 and wanted + OVERHEAD[memory] > self.budget(memory)


class Checker:
    def __init__(self, history):
        self.history = [note | {"line": line} for line, note in enumerate(history)]
        self._by_event = collections.defaultdict(list)
        notes, faults = collections.defaultdict(list), collections.defaultdict(set)
        for note in self.history:
            self._by_event[note["event"]].append(note)
            if note["by"] == "job":
                notes[note["job"], note["attempt"]].append(note)
            elif note["by"] == "fault" and "job" in note:
                faults[note["job"], note["attempt"]].add(note["event"])
        self.noted_attempts = set(notes)
        self.final = {note["job"]: note for note in self.all("final")}
        self.asked = {note["name"]: note for note in self.all("submitting")}
        self.cancelled = {note["job"] for note in self.all("cancelling")}
        self.attempts = {}
        for job, final in self.final.items():
            options = self.asked[final["name"]]["options"]
            self.attempts[job] = [
                Attempt(job, n, told, log, notes[job, n], faults[job, n], options)
                for n, (told, log) in enumerate(
                    zip(final["attempts"], final["logs"], strict=True), 1
                )
            ]

    def all(self, *events):
        return [note for event in events for note in self._by_event[event]]

    def each_attempt(self):
        return (attempt for attempts in self.attempts.values() for attempt in attempts)

    @functools.cached_property
    def _spans(self):
        spans = collections.defaultdict(list)
        for note in self.all("over"):
            began = self.all(note["of"])[len(spans[note["of"]])]
            spans[note["of"]].append((began["time"], note["time"]))
        for note in self.all("server exited"):
            ends = self.all("kill server", "stop server", "server exited")
            since = min(end["time"] for end in ends if end["pid"] == note["pid"])
            # Each search follows an answer of the server's, and the first may follow an old one.
            later = [found["time"] for found in self.all("found") if found["line"] > note["line"]]
            spans["no server"].append((since, later[1] if later[1:] else float("inf")))
        return spans

    def during(self, fault, start, end):
        return any(
            since <= end and start <= until + AFTERMATH for since, until in self._spans[fault]
        )

    def met(self, attempt, fault):
        return self.during(fault, attempt.told["start"], attempt.told["end"] or float("inf"))

    def _was_parked(self, attempt):
        return attempt.number in self.final[attempt.job].get("parked", ())

    def jobs_are_kept_and_run_once_at_a_time(self):
        names = collections.Counter(final["name"] for final in self.final.values())
        yield from (f"{name} became {count} jobs" for name, count in names.items() if count > 1)
        for note in self.all("submitted"):
            if self.final.get(note["job"], {}).get("name") != note["name"]:
                yield f"job {note['job']} was acknowledged, and is lost"
                continue
            for earlier in note["after"]:
                starts = [n for attempt in self.attempts[note["job"]] for n in attempt.notes]
                done = [
                    n for a in self.attempts.get(earlier, []) for n in a.noted("exit", status=0)
                ]
                if starts and not (done and done[-1]["line"] < starts[0]["line"]):
                    yield f"job {note['job']} ran before job {earlier} had succeeded"
        known = {(attempt.job, attempt.number) for attempt in self.each_attempt()}
        for job, number in sorted(self.noted_attempts - known):
            yield f"attempt {job}.{number} ran, and the server knows nothing of it"
        for job, final in self.final.items():
            yield from self._check_life(job, final, self.attempts[job])
        for told in self.all("told", "cancelled"):
            yield from self._check_nothing_is_taken_back(told)

    def _check_life(self, job, final, attempts):
        if final["state"] in LIVE:
            yield f"job {job} never ended"
        if final["state"] == "succeeded":
            if not (attempts and attempts[-1].noted("exit", status=0)):
                yield f"job {job} is said to have succeeded, but never got to its end"
            promised = "result" in self.asked[final["name"]]["steps"].split()
            if promised and final["results"].get("result") != job:
                yield f"the result of job {job} is lost"
        last_line, saved = -1, 0
        for attempt in attempts:
            starts = attempt.noted("start")
            if len(starts) > 1:
                yield f"{attempt} ran {len(starts)} times"
            if starts and (not starts[0]["alone"] or starts[0]["line"] < last_line):
                yield f"{attempt} began while an earlier one was alive"
            if starts and starts[0]["checkpoint"] < saved:
                yield f"{attempt} did not find the checkpoint of an earlier one"
            last_line = max([last_line, *(note["line"] for note in attempt.notes)])
            saved = max(saved, attempt.most("saved", "checkpoint"))

    def _check_nothing_is_taken_back(self, told):
        job, final = told["job"], self.final.get(told["job"])
        if final is None:
            yield f"job {job} was shown, and is lost"
            return
        ended = [attempt for attempt in told["attempts"] if attempt["end"]]
        if (
            told["state"] not in (*LIVE, final["state"])
            or ended != final["attempts"][: len(ended)]
            or len(told["attempts"]) > len(final["attempts"])
        ):
            yield f"what was told of job {job} in line {told['line'] + 1} was taken back"
        if told["event"] == "cancelled" and len(final["attempts"]) > len(told["attempts"]):
            yield f"job {job} started again after its cancel was acknowledged"

    def nothing_else_is_taken_down(self):
        statuses = {"kill server": (-9,), "stop server": (0, -15)}
        allowed = {
            (n["pid"], s) for kind in statuses for n in self.all(kind) for s in statuses[kind]
        }
        for note in self.all("server exited"):
            no_room = note["status"] == 1 and self.during("fill disk", note["time"], note["time"])
            # A child of the last one held its lock for a moment longer, between fork and exec.
            too_soon = note["status"] == ALREADY_RUNNING
            if (note["pid"], note["status"]) not in allowed and not no_room and not too_soon:
                yield f"a server ended by itself, with status {note['status']}"
        for note in self.all("refused"):
            if not self.during("fill disk", note["time"], note["time"]):
                yield f"a call was refused for no reason: {note['message']}"
        for note, final in self._clients():
            fine = final and (note["command"] == "logs" or final["state"] == "succeeded")
            own_failure = note["status"] < 0 or note["status"] == 125
            if own_failure or not final or (note["status"] == 0) != fine:
                yield f"the client of {note['name']} exited with {note['status']}: {note['errors']}"
        for attempt in self.each_attempt():
            cap = attempt.options.get("gpu_memory")
            if cap and attempt.most("holds", "gpu") > cap:
                yield f"{attempt} was let past its cap on a GPU"

    def _clients(self):
        """Those that were not cut, and did not find the server away or its disk full at first."""
        cut = {note["pid"] for note in self.all("cut client")}
        finals = {final["name"]: final for final in self.final.values()}
        for note in self.all("exited"):
            turned_away = note["status"] == 125 and not note["output"]
            span = note["started"], note["time"]
            excused = self.during("no server", *span) or self.during("fill disk", *span)
            if note["pid"] not in cut and not (turned_away and excused):
                yield note, finals.get(note["name"])

    def attempts_inside_their_budgets_are_spared(self):
        for attempt in self.each_attempt():
            cause, summary = attempt.told["cause"], attempt.told["summary"]
            for memory, oom, hog in (
                ("host", "host_oom", "hog host"),
                ("gpu", "device_oom", "hog gpu"),
            ):
                refused = memory == "gpu" and attempt.noted("exit", why="gpu")
                if (cause != oom and not refused) or attempt.passed_budget(memory):
                    continue
                if not (self.met(attempt, hog) and (refused or "other programs" in summary)):
                    yield f"{attempt} was denied {memory} memory inside its budget: {summary}"
            if cause == "cancelled" and attempt.job not in self.cancelled:
                yield f"{attempt} was cancelled, and nobody had asked for that"
            if cause == "preempted" and not attempt.options.get("preemptible"):
                yield f"{attempt} had to make way, and was not preemptible"
            if cause == "killed" and "kill job" not in attempt.faults:
                yield f"{attempt} was killed, and not by a fault"

    def attempts_outlive_the_server_with_whole_output(self):
        # A spare worker is not yet any attempt's, so its death may cost any one of them.
        spares = len(self.all("kill spare"))
        for attempt in self.each_attempt():
            if attempt.told["cause"] == "worker_lost" and not attempt.faults & WORKER_KILLS:
                # Another program may take the GPU between the server's look and the restore.
                spares -= not (self._was_parked(attempt) and self.met(attempt, "hog gpu"))
                if spares < 0:
                    yield f"{attempt} lost its worker, which nobody had killed"
                continue
            label = f"{attempt.job}.{attempt.number} line"
            count = max(attempt.most("printed", "lines"), attempt.log.count("\n") + 1)
            stream = "".join(f"{label} {line}\n" for line in range(count))
            # What a killed worker had not yet read from the pipe goes with it, and the server
            # kills one that does not obey an order to stop.
            stopped = attempt.told["cause"] in ("cancelled", "host_oom", "device_oom", "preempted")
            may_be_cut = attempt.faults & {"kill supervisor", "kill worker"} or (
                "freeze worker" in attempt.faults and stopped
            )
            if not stream.startswith(attempt.log):
                yield f"the log of {attempt} is not what it wrote"
            elif attempt.log.count("\n") < attempt.most("printed", "lines") and not may_be_cut:
                yield f"the log of {attempt} lacks its end"
        for note, final in self._clients():
            if final and note["output"] != "".join(final["logs"]):
                yield f"the client of {note['name']} was not given its output, each byte once"

    def waits_and_deaths_are_explained(self):
        for told in self.all("told"):
            if told["state"] == "queued" and not told["wait_reason"]:
                yield f"job {told['job']} waited, and did not say for what"
        for job, final in self.final.items():
            if not final["summary"]:
                yield f"job {job} ended, and did not say how"
        for attempt in self.each_attempt():
            told = attempt.told
            if told["cause"] != "none" and not told["summary"]:
                yield f"{attempt} did not say why it died"
            if told["cause"] not in ("none", "cancelled", "preempted") and not told["advice"]:
                yield f"{attempt} did not say what would help"
            if told["cause"] not in (causes := self._possible_causes(attempt)):
                yield f"{attempt} is attributed to {told['cause']}, not one of {sorted(causes)}"

    def _possible_causes(self, attempt):
        exited = attempt.noted("exit", why="status")
        evidence = {
            "none": exited and exited[0]["status"] == 0,
            "user_error": exited and exited[0]["status"] != 0,
            "native_crash": attempt.noted("crash"),
            "hang": "hang_timeout" in attempt.options,
            "timeout": "timeout" in attempt.options,
            "disk_full": self.met(attempt, "fill disk")
            and (not exited or exited[0]["status"] != 0),
        }
        # The two promises before this one answer for the rest.
        others = {"host_oom", "device_oom", "cancelled", "killed", "worker_lost", "preempted"}
        return others | {cause for cause, found in evidence.items() if found}

    def ended_attempts_leave_nothing(self):
        ended, ended_before_search = set(), set()
        for note in self.history:
            if note["event"] in ("told", "cancelled", "final"):
                numbered = enumerate(note["attempts"], 1)
                ended |= {(note["job"], number) for number, told in numbered if told["end"]}
            elif note["event"] == "searching":
                ended_before_search = set(ended)
            elif note["event"] == "found":
                for job, number in ended_before_search.intersection(map(tuple, note["attempts"])):
                    yield f"attempt {job}.{number} had ended, and still had a process"
            elif note["by"] == "job" and (note["job"], note["attempt"]) in ended:
                yield f"attempt {note['job']}.{note['attempt']} had ended, and still wrote"
        for note in self.all("drained"):
            for device, size in note["charged"].items():
                if size:
                    yield f"{size} bytes of {device} were never released"
        yield from self._check_no_budget_is_given_twice()

    def _check_no_budget_is_given_twice(self):
        """Between its first note and its last, an attempt surely had its declared budgets."""
        [sizes] = self.all("began")
        changes = []
        for attempt in self.each_attempt():
            caps = {"host": attempt.options.get("memory", 0)}
            if not self._was_parked(attempt):
                caps |= dict.fromkeys(attempt.told["gpus"], attempt.options.get("gpu_memory", 0))
            for device, cap in caps.items() if attempt.notes else ():
                changes.append((attempt.notes[0]["line"], device, cap))
                changes.append((attempt.notes[-1]["line"], device, -cap))
        given = collections.Counter()
        for line, device, change in sorted(changes):
            given[device] += change
            if change > 0 and given[device] > sizes["host" if device == "host" else "gpu"]:
                yield f"in line {line + 1}, budgets that were still held on {device} were given out"

    def jobs_run_what_was_submitted(self):
        for attempt in self.each_attempt():
            wanted = self.asked[self.final[attempt.job]["name"]].get("settings")
            for note in attempt.noted("settings"):
                if note["value"] != wanted:
                    yield f"{attempt} had settings {wanted} at its submit, and read {note['value']}"

    def no_work_is_destroyed(self):
        removed = {note["job"] for note in self.all("removed")}
        for job, final in self.final.items():
            attempts = self.attempts[job]
            writers = [attempt for attempt in attempts if attempt.noted("wrote")]
            for attempt, kept in zip(attempts[:-1], final["kept"], strict=True):
                if kept is None and not self._may_make_room(attempt):
                    yield f"the kept files of {attempt} are gone"
                model = (kept or {}).get(f"best-{job}")
                if attempt in writers[:-1] and model != str(attempt.number):
                    yield f"a retry wrote over the model of {attempt}, and it was not kept"
            saved = self._last_saved(job)
            if saved and int(final["checkpoints"].get("saves", 0)) < saved:
                yield f"checkpoint {saved} of job {job} cannot be fetched"
            if (
                saved
                and job in removed
                and not (final["state"] == "succeeded" and final["results"])
            ):
                yield f"a plain remove dropped the checkpoint of job {job}"

    def _may_make_room(self, attempt):
        """Whether a later attempt went on from its checkpoint, and the disk was full after it."""
        later = self.attempts[attempt.job][attempt.number :]
        # A kill can fall between a save and its note, so what was found afterwards counts.
        began = attempt.most("start", "checkpoint")
        last = int(self.final[attempt.job]["checkpoints"].get("saves", 0))
        went_on = any(began < one.most("start", "checkpoint") < last for one in later)
        return went_on and any(self.met(one, "fill disk") for one in later)

    def _last_saved(self, job):
        return max(
            (one.most("saved", "checkpoint") for one in self.attempts.get(job, [])), default=0
        )

    def whatever_ended_can_go_on(self):
        for note in self.all("submitted"):
            for attempt in self.attempts.get(note["job"], []) if "resumes" in note else ():
                starts = attempt.noted("start")
                if starts and starts[0]["checkpoint"] < self._last_saved(note["resumes"]):
                    yield f"{attempt} did not find the checkpoint of job {note['resumes']}"
                if attempt.told["cause"] == "user_error" and not starts:
                    yield f"{attempt} could not start from job {note['resumes']}"


PROMISES = {
    1: Checker.jobs_are_kept_and_run_once_at_a_time,
    2: Checker.nothing_else_is_taken_down,
    3: Checker.attempts_inside_their_budgets_are_spared,
    4: Checker.attempts_outlive_the_server_with_whole_output,
    5: Checker.waits_and_deaths_are_explained,
    6: Checker.ended_attempts_leave_nothing,
    7: Checker.jobs_run_what_was_submitted,
    8: Checker.no_work_is_destroyed,
    9: Checker.whatever_ended_can_go_on,
}


def without_torn_note(line, offset):
    """Drops the start of a job's note that was never finished, from the line at `offset`.

    Linux gives up a write between two pages if the writer has been killed. The next note then
    follows on the same line, and the job is as if it had been killed just before it wrote.
    """
    to_page_end = -offset % mmap.PAGESIZE
    start, rest = line[:to_page_end], line[to_page_end:]
    by_a_job = JOB_NOTE_START.startswith(start[: len(JOB_NOTE_START)])
    unfinished = len(start) == to_page_end and not start.endswith(b"\n")
    return rest if by_a_job and unfinished and (not rest or rest.startswith(NOTE_START)) else line


def read_history(path):
    history, offset = [], 0
    with open(path, "rb") as file:
        for line in file:
            if whole := without_torn_note(line, offset):
                history.append(json.loads(whole))
            offset += len(line)
    return history


def check(history):
    """Returns each breach, as the promise's number and a sentence."""
    checker = Checker(history)
    breaches = ((number, text) for number, find in PROMISES.items() for text in find(checker))
    return list(dict.fromkeys(breaches))


if __name__ == "__main__":
    found = check(read_history(sys.argv[1]))
    sys.exit("\n".join(f"promise {number}: {text}" for number, text in found) or None)
