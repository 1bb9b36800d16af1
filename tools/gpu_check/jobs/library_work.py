"""Real work for each GPU library. Each gives its largest error, or None if it cannot be had here.

An error is a fraction of the largest value, against the same work in double precision on the CPU.
"""

import importlib
import os
import tempfile
from typing import Any

DEVICE = "cuda"
# Kept until the process ends, so that the server can measure it.
HELD_BYTES = 256 << 20
_held: list[Any] = []


def _error(found: Any, wanted: Any) -> float:
    return float(abs(found - wanted).max() / abs(wanted).max())


def _against_the_cpu(torch: Any, plain: Any, on_device: Any, *shapes: tuple[int, ...]) -> float:
    """Compares the result, and the gradient of each input."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    sides = []
    for function, place in ((on_device, DEVICE), (plain, torch.float64)):
        moved = [tensor.to(place).requires_grad_() for tensor in inputs]
        result = function(*moved)
        sides.append([result.detach(), *torch.autograd.grad(result.square().sum(), moved)])
    _held.append(torch.ones(HELD_BYTES, dtype=torch.uint8, device=DEVICE))
    return max(_error(found.cpu(), wanted) for found, wanted in zip(*sides, strict=True))


def cudnn() -> float | None:
    torch = importlib.import_module("torch")
    if DEVICE == "cuda" and not torch.backends.cudnn.is_available():
        return None
    torch.backends.cudnn.benchmark = True
    convolve = torch.nn.functional.conv2d
    return _against_the_cpu(torch, convolve, convolve, (8, 16, 32, 32), (32, 16, 3, 3))


def torch_compile() -> float:
    # A pool of compilers would take longer to start than these few kernels take.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch = importlib.import_module("torch")

    def plain(one: Any, other: Any) -> Any:
        return (one * other).tanh() + one

    return _against_the_cpu(torch, plain, torch.compile(plain), (256, 256), (256, 256))


def _reduce(rank: int, ranks: int, folder: str, errors: Any) -> None:
    torch = importlib.import_module("torch")
    torch.cuda.set_device(rank)
    group = torch.distributed
    group.init_process_group("nccl", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    tensor = torch.full((HELD_BYTES // 4,), rank + 1.0, device=DEVICE)
    group.all_reduce(tensor)
    errors.put(_error(tensor.cpu(), torch.tensor(ranks * (ranks + 1) / 2)))
    group.destroy_process_group()


def nccl() -> float | None:
    """With a process for each GPU that the job has."""
    torch = importlib.import_module("torch")
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    ranks = torch.cuda.device_count()
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_reduce, args=(ranks, folder, errors), nprocs=ranks)
    return max(float(errors.get()) for _ in range(ranks))


def _multiply(arrays: Any, to_host: Any) -> float:
    """`arrays` is a module like NumPy."""
    numpy = importlib.import_module("numpy")
    square = numpy.random.default_rng(0).standard_normal((256, 256))
    moved = arrays.asarray(square, dtype="float32")
    _held.append(arrays.ones(HELD_BYTES, dtype="uint8"))
    to_host(_held[-1][-1:])
    return _error(to_host(arrays.tanh(moved) @ moved), numpy.tanh(square) @ square)


def jax() -> float | None:
    module = importlib.import_module("jax")
    if DEVICE == "cuda" and module.default_backend() != "gpu":
        return None
    return _multiply(importlib.import_module("jax.numpy"), module.device_get)


def cupy() -> float:
    module = importlib.import_module("cupy")
    return _multiply(module, module.asnumpy)


def cupy_is_refused(count: int) -> bool:
    module = importlib.import_module("cupy")
    try:
        module.empty(count, dtype="uint8")
    except module.cuda.memory.OutOfMemoryError:
        return True
    return False
