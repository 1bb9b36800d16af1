"""What a notebook's kernel saves of a GPU."""

import math

from gpu_check.outcome import NotApplicableError, require
from gpu_check.rig import Rig

# A GPU may add up in another order from one run to the next.
_TOLERANCE = 1e-5


def snapshot(rig: Rig) -> str:
    """A model, fused Adam and the generators come back on the GPU, and train on as they would."""
    job = rig.job("--gpus=1", "--retries=0")
    found = job.ask("notebook")
    job.finish()
    require(not found["error"], f"the save failed: {found['error']}")
    restored = found["restored"]
    require(not restored["differences"], "; ".join(restored["differences"]))
    require(restored["devices"] == ["cuda"], f"they came back on {restored['devices']}")
    if found["saved"] == found["stepped"]:
        raise NotApplicableError("they came back on the GPU, but it computes nothing to compare")
    require(restored["saved"] == found["saved"], "they came back with other values")
    pairs = zip(restored["stepped"], found["stepped"], strict=True)
    alike = all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in pairs)
    require(alike, "the next step differs from that of the process which saved them")
    return f"{len(found['saved'])} tensors were equal, and so was the next step"


POINTS = (snapshot,)
