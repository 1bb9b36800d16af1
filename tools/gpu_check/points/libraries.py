"""Other libraries under the guard, where this Python has them."""

from gpu_check.jobs.library_work import HELD_BYTES
from gpu_check.outcome import NotApplicableError, require, size
from gpu_check.puppet import Puppet
from gpu_check.rig import Rig

# Libraries may multiply float32 with 10 bits of precision.
_TOLERANCE = 0.01


def _work(rig: Rig, job: Puppet, function: str, module: str) -> str:
    """Requires right answers, and that the job was measured and took no more than it needs."""
    if not job.ask("has_module", module):
        raise NotApplicableError(f"this Python has no {module}")

    def compute(program: Puppet) -> float:
        error: float | None = program.ask("library", function)
        if error is None:
            raise NotApplicableError(f"this Python has no {function} for the GPU")
        require(error < _TOLERANCE, f"its answers differ from the CPU's by {error:.1e}")
        return error

    error = rig.unless_it_fails_alone(job, compute)
    peak = job.finish()["attempts"][0]["devices"][0]["peak_bytes"]
    require(peak >= HELD_BYTES, f"it held {size(HELD_BYTES)}, and its peak is {size(peak)}")
    require(peak < rig.share(0.7), f"it took {size(peak)} for {size(HELD_BYTES)} of data")
    return f"within {error:.1e} of the CPU, at a peak of {size(peak)}"


def cudnn(rig: Rig) -> str:
    """A convolution that cudnn.benchmark has tuned gives the CPU's answers."""
    return _work(rig, rig.job("--gpus=1", "--retries=0"), "cudnn", "torch.backends.cudnn")


def torch_compile(rig: Rig) -> str:
    """A function from torch.compile gives the CPU's answers."""
    return _work(rig, rig.job("--gpus=1", "--retries=0"), "torch_compile", "triton")


def nccl(rig: Rig) -> str:
    """NCCL adds up a tensor, across two GPUs where there are two."""
    count = min(2, len(rig.gpus))
    if count > 1:
        rig.server.start(*rig.server_flags(count))
    found = _work(rig, rig.job(f"--gpus={count}", "--retries=0"), "nccl", "torch.distributed")
    return f"{found}, on {'two GPUs' if count > 1 else 'one GPU'}"


def jax(rig: Rig) -> str:
    """JAX gives the CPU's answers, and does not grab the card."""
    return _work(rig, rig.job("--gpus=1", "--retries=0"), "jax", "jax")


def cupy(rig: Rig) -> str:
    """CuPy gives the CPU's answers, and its usual OutOfMemoryError past a cap."""
    found = _work(rig, rig.job("--gpus=1", "--retries=0"), "cupy", "cupy")
    capped = rig.job(rig.cap(0.4), "--retries=0")
    refused = capped.ask("library", "cupy_is_refused", rig.share(0.5))
    require(refused, f"it was given {size(rig.share(0.5))} under a cap of {size(rig.share(0.4))}")
    return found


POINTS = (cudnn, torch_compile, nccl, jax, cupy)
