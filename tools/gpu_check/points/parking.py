"""Whether the driver moves a job's GPU memory to the host and back, under the guard."""

from gpu_check.outcome import GIB, NotApplicableError, require, size
from gpu_check.rig import Rig
from gpu_check.server import Json

_MOST_PARKED = 2 * GIB


def _judge_driver(rig: Rig) -> None:
    def judged() -> Json | None:
        protections = rig.server.json("server", "status")["protections"]
        found: Json = next(one for one in protections if one["name"] == "GPU parking")
        return None if " tried" in found["detail"] else found

    verdict = rig.server.until("the server's trial of parking", judged)
    if not verdict["active"]:
        raise NotApplicableError(verdict["detail"])


def make_way(rig: Rig) -> str:
    """A preemptible job is parked for an urgent one, and goes on with its memory intact."""
    _judge_driver(rig)
    held = min(rig.share(0.3), _MOST_PARKED)
    low = rig.job(rig.cap(0.6), "--preemptible", "--retries=0")
    before = low.ask("take_random", held)
    urgent = rig.job(rig.cap(0.95), "--priority=1")
    # More than the GPU has beside what the other job held.
    took = urgent.take(rig.share(0.95) - held * 3 // 4)
    job = low.status()
    require(job["wait_reason"].startswith("parked"), job["attempts"][0]["summary"] or "not parked")
    require(took, "the urgent job could not have the memory that was parked")
    urgent.finish()
    require(low.ask("digest") == before, "its memory came back changed")
    require(low.take(held // 8), "it could allocate no more after its return")
    low.finish()
    return f"{size(held)} went to the host and came back, in one attempt"


POINTS = (make_way,)
