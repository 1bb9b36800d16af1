"""What works in a shell works in a job."""

from gpu_check.machine import VISIBILITY, same_gpu
from gpu_check.outcome import MIB, NotApplicableError, require
from gpu_check.puppet import Puppet
from gpu_check.rig import Rig

_ALLOCATOR_VARIABLES = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)


def own_settings(rig: Rig) -> str:
    """No allocator setting is made for a script, so its own one holds."""
    job = rig.job("--gpus=1", "--retries=0")
    found = job.ask("variables", *_ALLOCATOR_VARIABLES)
    require(not found, f"it was given {found}")

    def choose(program: Puppet) -> None:
        program.ask("set_variable", "PYTORCH_ALLOC_CONF", "max_split_size_mb:123")
        program.take(MIB)
        require(program.ask("largest_split") == 123 * MIB, "PYTORCH_ALLOC_CONF was not heeded")

    rig.unless_it_fails_alone(job, choose)
    return "PyTorch heeded the script's PYTORCH_ALLOC_CONF"


def shared_tensor(rig: Rig) -> str:
    """A spawned process changes its parent's tensor while pidfd_getfd is refused, as in Docker."""

    def share(program: Puppet) -> float:
        sums: list[float] | None = program.ask("share")
        if sums is None:
            raise NotApplicableError("the kernel takes no seccomp filter")
        require(sums[0] == sums[1], f"the child left a sum of {sums[0]}, the parent has {sums[1]}")
        return sums[0]

    job = rig.job("--gpus=1", "--retries=0")
    total = rig.unless_it_fails_alone(job, share)
    job.finish()
    return f"both found a sum of {total:.0f}"


def gpu_zero(rig: Rig) -> str:
    """CUDA_VISIBLE_DEVICES holds numbers, and a script that sets it to 0 gets its job's GPU."""
    numbers = []
    for gpu in rig.gpus[:2]:
        if len(rig.gpus) > 1:
            rig.server.start(*rig.other_flags, "--gpus", gpu["id"])
        job = rig.job("--gpus=1", "--retries=0")
        [number] = job.ask("variables", "CUDA_VISIBLE_DEVICES").values()
        require(number.isdigit(), f"CUDA_VISIBLE_DEVICES is {number}")
        job.ask("set_variable", "CUDA_VISIBLE_DEVICES", "0")
        require(job.take(64 * MIB), f"on GPU {number} it was refused 64 MiB")
        [seen] = job.ask("describe")["gpus"]
        if any(same_gpu(own["uuid"], gpu["id"]) for own in rig.torch.gpus):
            require(same_gpu(seen["uuid"], gpu["id"]), f"it got {seen['uuid']}, not {gpu['id']}")
        job.finish()
        require(job.gpu()["peak_bytes"] >= 64 * MIB, f"its memory was not on {gpu['id']}")
        numbers.append(number)
    return f"it did so on GPU {' and '.join(numbers)}"


def given_gpus(rig: Rig) -> str:
    """A private server uses only the GPUs that its user was given."""
    scout = rig.job("--gpus=1")
    given = scout.ask("variables", *VISIBILITY, "CUDA_DEVICE_ORDER")
    scout.finish()
    for variables, wanted in ((given, [rig.gpu_id]), (dict.fromkeys(VISIBILITY, ""), [])):
        rig.server.start(*rig.other_flags, env=rig.seeing(variables))
        found = [gpu["id"] for gpu in rig.server.gpus()]
        require(found == wanted, f"with {variables} it has {found}")
    return f"with CUDA_VISIBLE_DEVICES={given['CUDA_VISIBLE_DEVICES']} it had that one, else none"


def launchers(rig: Rig) -> str:
    """Two torchrun jobs with default flags run at once, each with a port of its own."""
    scout = rig.job("--device=cpu")
    if not scout.ask("has_module", "torch.distributed.run"):
        raise NotApplicableError("this PyTorch has no torchrun")
    scout.finish()
    torchrun = [rig.python, "-m", "torch.distributed.run", "--no-python"]
    jobs = [rig.job(rig.cap(0.3), "--retries=0", through=torchrun) for _ in range(2)]
    ports = [job.ask("variables", "MASTER_PORT")["MASTER_PORT"] for job in jobs]
    require(ports[0] != ports[1], f"both have port {ports[0]}")
    for job in jobs:
        job.finish()
    return f"they had ports {' and '.join(ports)}"


POINTS = (own_settings, shared_tensor, gpu_zero, given_gpus, launchers)
