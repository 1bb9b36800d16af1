"""The checker passes a history that keeps the promises, and names each one that is broken."""

import json
import mmap

import pytest

from soak_checker import MIB, PROMISES, check, read_history

CAP = 64 * MIB


def told(cause, start, end, gpus):
    words = "" if cause == "none" else "Some words."
    return {
        "cause": cause,
        "summary": words,
        "advice": words,
        "start": start,
        "end": end,
        "host": CAP,
        "gpus": gpus,
    }


class Story:
    """Job 1 crashes, and then succeeds on a GPU while the server is killed. Job 2 waits for it."""

    def __init__(self):
        self.notes = {}
        gpus = {"gpu-0": 1024 * MIB}
        self.crash, self.success = told("native_crash", 3, 9, gpus), told("none", 9, 20, gpus)
        self.second = told("none", 20, 24, {})
        options = {"memory": CAP, "gpu_memory": 1024 * MIB}
        one = {"job": "1", "name": "one", "wait_reason": "", "summary": "Succeeded."}
        two = one | {"job": "2", "name": "two"}
        logs = ["1.1 line 0\n", "1.2 line 0\n1.2 line 1\n"]
        ended = {"state": "succeeded", "kept": [{"best-1": "1"}], "checkpoints": {"saves": "1"}}

        client, job = self._client, self._job
        client("began", "began", host=CAP, gpu=2048 * MIB)
        client("ask 1", "submitting", name="one", steps="result", options=options, settings=4)
        client("ack 1", "submitted", name="one", job="1", after=[])
        client("ask 2", "submitting", name="two", steps="", options={"memory": CAP})
        client("ack 2", "submitted", name="two", job="2", after=["1"])
        client("waits", "told", **two | {"wait_reason": "job 1"}, state="queued", attempts=[])
        job("start 1.1", "start", "1", 1, alone=1, checkpoint=0)
        job("print 1.1", "printed", "1", 1, lines=1)
        job("save 1.1", "saved", "1", 1, checkpoint=1)
        job("read 1.1", "settings", "1", 1, value=4)
        job("write 1.1", "wrote", "1", 1)
        job("crash 1.1", "crash", "1", 1)
        client("crashed", "told", **one, state="running", attempts=[self.crash])
        client("search", "searching")
        client("found", "found", attempts=[])
        job("start 1.2", "start", "1", 2, alone=1, checkpoint=1)
        job("want 1.2", "wants", "1", 2, host=8 * MIB)
        job("hold 1.2", "holds", "1", 2, gpu=512 * MIB)
        self.add("kill", "fault", "kill server", pid=7)
        self.add("death", "rig", "server exited", pid=7, status=-9)
        job("print 1.2", "printed", "1", 2, lines=2)
        job("write 1.2", "wrote", "1", 2)
        job("exit 1.2", "exit", "1", 2, status=0, why="status")
        job("start 2.1", "start", "2", 1, alone=1, checkpoint=0)
        job("exit 2.1", "exit", "2", 1, status=0, why="status")
        follower = {"command": "run", "name": "one", "pid": 8, "started": 0, "errors": ""}
        client("follower", "exited", **follower, status=0, output="".join(logs))
        attempts = [self.crash, self.success]
        client("final 1", "final", **one, **ended, attempts=attempts, logs=logs, results={})
        self["final 1"]["results"]["result"] = "1"
        client("final 2", "final", **two, **ended, attempts=[self.second], logs=[""], results={})
        self["final 2"]["kept"] = []
        client("remove 1", "removed", job="1")
        client("drained", "drained", charged={"host": 0})

    def __getitem__(self, label):
        return self.notes[label]

    def add(self, label, by, event, **fields):
        self.notes[label] = {"by": by, "event": event, "time": len(self.notes), **fields}

    def _client(self, label, event, **fields):
        self.add(label, "client", event, **fields)

    def _job(self, label, event, job, attempt, **fields):
        self.add(label, "job", event, job=job, attempt=attempt, **fields)

    def repeat(self, label, *, after, **changes):
        notes = list(self.notes.items())
        place = list(self.notes).index(after) + 1
        notes.insert(place, (f"{label} again", self[label] | changes))
        self.notes = dict(notes)

    def move(self, label, *, after):
        self.repeat(label, after=after)
        del self.notes[label]

    def breaches(self):
        return check(list(self.notes.values()))


def rewrite_log(story, text):
    story["final 1"]["logs"][1] = text


BREACHES = [
    (1, "acknowledged, and is lost", lambda s: s.notes.pop("final 2")),
    (1, "became 2 jobs", lambda s: s.repeat("final 2", after="final 2", job="3")),
    (1, "never ended", lambda s: s["final 2"].update(state="running")),
    (1, "never got to its end", lambda s: s.notes.pop("exit 2.1")),
    (1, "ran 2 times", lambda s: s.repeat("start 1.2", after="start 1.2")),
    (1, "an earlier one was alive", lambda s: s["start 1.2"].update(alone=0)),
    (1, "an earlier one was alive", lambda s: s.move("start 1.2", after="save 1.1")),
    (1, "knows nothing of it", lambda s: s.repeat("start 2.1", after="exit 2.1", attempt=2)),
    (1, "did not find the checkpoint", lambda s: s["start 1.2"].update(checkpoint=0)),
    (1, "the result of job 1 is lost", lambda s: s["final 1"].update(results={})),
    (1, "ran before job 1", lambda s: s.move("start 2.1", after="print 1.2")),
    (1, "taken back", lambda s: s["crashed"].update(state="failed")),
    (1, "after its cancel", lambda s: s["crashed"].update(event="cancelled")),
    (2, "ended by itself", lambda s: s.notes.pop("kill")),
    (2, "ended by itself", lambda s: s["death"].update(status=-11)),
    (2, "exited with -11", lambda s: s["follower"].update(status=-11)),
    (2, "exited with 125", lambda s: s["follower"].update(status=125)),
    (2, "refused for no reason", lambda s: s.add("no", "client", "refused", message="")),
    (2, "past its cap", lambda s: s["hold 1.2"].update(gpu=1025 * MIB)),
    (3, "denied host memory", lambda s: s.crash.update(cause="host_oom")),
    (3, "denied gpu memory", lambda s: s.crash.update(cause="device_oom")),
    (3, "denied gpu memory", lambda s: s["crash 1.1"].update(event="exit", status=1, why="gpu")),
    (3, "nobody had asked", lambda s: s.crash.update(cause="cancelled")),
    (3, "not by a fault", lambda s: s.crash.update(cause="killed")),
    (4, "lost its worker", lambda s: s.crash.update(cause="worker_lost")),
    (4, "lacks its end", lambda s: rewrite_log(s, "1.2 line 0\n")),
    (4, "not what it wrote", lambda s: rewrite_log(s, "1.2 line 1\n")),
    (4, "not what it wrote", lambda s: rewrite_log(s, "1.2 line 0\n1.2 line 0\n1.2 line 1\n")),
    (4, "each byte once", lambda s: s["follower"].update(output="1.1 line 0\n")),
    (5, "did not say for what", lambda s: s["waits"].update(wait_reason="")),
    (5, "did not say how", lambda s: s["final 2"].update(summary="")),
    (5, "did not say why", lambda s: s.crash.update(summary="")),
    (5, "what would help", lambda s: s.crash.update(advice="")),
    (5, "attributed to user_error", lambda s: s.crash.update(cause="user_error")),
    (5, "attributed to disk_full", lambda s: s.crash.update(cause="disk_full")),
    (6, "still had a process", lambda s: s["found"].update(attempts=[["1", 1]])),
    (6, "still wrote", lambda s: s.repeat("crash 1.1", after="crashed", event="daemon")),
    (6, "never released", lambda s: s["drained"].update(charged={"host": 1})),
    (6, "were given out", lambda s: s.repeat("exit 1.2", after="start 2.1", event="daemon")),
    (7, "and read 5", lambda s: s["read 1.1"].update(value=5)),
    (8, "was not kept", lambda s: s["final 1"].update(kept=[{"best-1": "2"}])),
    (8, "are gone", lambda s: s["final 1"].update(kept=[None])),
    (8, "cannot be fetched", lambda s: s["final 1"].update(checkpoints={})),
    (8, "a plain remove dropped", lambda s: s["final 1"].update(state="failed")),
    (9, "did not find the checkpoint", lambda s: s["ack 2"].update(resumes="1")),
]


def test_a_sound_history_passes():
    assert Story().breaches() == []
    assert {promise for promise, _, _ in BREACHES} == PROMISES.keys()


@pytest.mark.parametrize(("promise", "words", "spoil"), BREACHES, ids=range(len(BREACHES)))
def test_a_breach_is_found(promise, words, spoil):
    story = Story()
    spoil(story)
    assert any(number == promise and words in text for number, text in story.breaches())


def test_a_fault_excuses_only_its_own_victim():
    story = Story()
    story.crash.update(cause="killed")
    story.add("fault", "fault", "kill job", job="1", attempt=2)
    assert [promise for promise, _ in story.breaches()] == [3]
    story["fault"].update(attempt=1)
    assert story.breaches() == []


@pytest.mark.parametrize("went_on", [False, True])
@pytest.mark.parametrize("disk_full", [False, True])
def test_kept_files_may_go_only_for_room_and_after_progress(went_on, disk_full):
    story = Story()
    del story.notes["write 1.1"]
    story["final 1"].update(kept=[None], checkpoints={"saves": "2" if went_on else "1"})
    if disk_full:
        story.add("full", "fault", "fill disk", time=10)
        story.add("room", "fault", "over", of="fill disk", time=11)
    gone = [(8, "the kept files of attempt 1.1 are gone")]
    assert story.breaches() == ([] if went_on and disk_full else gone)


JOB_NOTE = '{"by":"job","event":"daemon"}\n'
CLIENT_NOTE = '{"by": "client", "event": "told"}\n'


def events_around_a_page_end(tmp_path, before, after):
    """Reads a history that has `before` at the end of its first page, and then `after`."""
    first = '{"by": "client", "event": "first"}'.ljust(mmap.PAGESIZE - len(before) - 1)
    path = tmp_path / "history.jsonl"
    path.write_text(f"{first}\n{before}{after}")
    return [note["event"] for note in read_history(path)][1:]


def test_a_note_that_a_kill_cut_short_costs_no_other(tmp_path):
    for cut in range(1, len(JOB_NOTE)):
        torn = JOB_NOTE[:cut]
        assert events_around_a_page_end(tmp_path, torn, CLIENT_NOTE) == ["told"]
        assert events_around_a_page_end(tmp_path, torn, JOB_NOTE) == ["daemon"]
        assert events_around_a_page_end(tmp_path, torn, "") == []


def test_a_whole_note_is_read_wherever_a_page_ends(tmp_path):
    for cut in range(len(JOB_NOTE) + 1):
        assert events_around_a_page_end(tmp_path, JOB_NOTE[:cut], JOB_NOTE[cut:]) == ["daemon"]


@pytest.mark.parametrize(
    ("before", "after"),
    [(JOB_NOTE[:15], JOB_NOTE[15:20] + CLIENT_NOTE), (CLIENT_NOTE[:20], JOB_NOTE), ("", '{"by"')],
    ids=["inside a page", "by a client", "at the end"],
)
def test_damage_that_no_kill_explains_is_an_error(tmp_path, before, after):
    with pytest.raises(json.JSONDecodeError):
        events_around_a_page_end(tmp_path, before, after)
