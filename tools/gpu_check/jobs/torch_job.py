"""The check's job. It carries out its --first orders, and then those that come over a socket.

PyTorch is imported by the first order that needs it, so that a job that needs none starts at once.
"""

import argparse
import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

_SOCKET_VARIABLE = "GPU_CHECK_SOCKET"
# From cuda.h.
_ATTACH_GLOBAL, _LIMIT_STACK_SIZE = 1, 0


@functools.cache
def _torch() -> Any:
    return importlib.import_module("torch")


def _call_driver(name: str, *arguments: object) -> None:
    """NVIDIA's, for what PyTorch has no call for. The thread must have PyTorch's context."""
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with error {code}")


def _add_one(_: int, tensor: Any, sums: Any) -> None:
    sums.put(tensor.add_(1).sum().item())


class Orders:
    def __init__(self) -> None:
        self._held: list[Any] = []
        self._quiet = threading.Event()

    def describe(self) -> dict[str, Any]:
        torch = _torch()
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = map(torch.cuda.get_device_properties, range(count))
        return {
            "version": str(torch.__version__),
            "kind": "hip" if torch.version.hip else "cuda" if torch.version.cuda else "",
            "gpus": [
                {"name": gpu.name, "uuid": str(getattr(gpu, "uuid", "")), "total": gpu.total_memory}
                for gpu in gpus
            ],
        }

    def variables(self, *names: str) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    def set_variable(self, name: str, value: str) -> None:
        os.environ[name] = value

    def has_module(self, name: str) -> bool:
        try:
            return importlib.util.find_spec(name) is not None
        except ModuleNotFoundError:
            return False

    def library(self, function: str, *arguments: object) -> object:
        return getattr(importlib.import_module("library_work"), function)(*arguments)

    def notebook(self) -> object:
        return importlib.import_module("notebook_work").save_and_restore()

    def pid(self) -> int:
        return os.getpid()

    def take(self, count: int, gpu: int = 0) -> None:
        torch = _torch()
        block = torch.empty(count, dtype=torch.uint8, device=f"cuda:{gpu}")
        block[-1:].fill_(1)
        torch.cuda.synchronize(gpu)
        self._held.append(block)

    def try_to_take(self, count: int, gpu: int = 0) -> bool:
        try:
            self.take(count, gpu)
        except _torch().cuda.OutOfMemoryError:
            return False
        return True

    def take_random(self, count: int) -> str:
        self.take(count)
        self._held[-1].random_()
        return self.digest()

    def digest(self) -> str:
        """Of the latest block."""
        hasher = hashlib.sha256()
        for part in self._held[-1].split(1 << 26):
            copy = part.cpu()
            hasher.update(ctypes.string_at(copy.data_ptr(), len(copy)))
        return hasher.hexdigest()

    def take_managed(self, count: int) -> None:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(count)
        _call_driver("cuMemAllocManaged", ctypes.byref(address), size, _ATTACH_GLOBAL)
        _call_driver("cuMemsetD8_v2", address, 1, size)
        _torch().cuda.synchronize()

    def take_on_host(self, count: int) -> None:
        self._held.append(b"x" * count)

    def grow_context(self, stack: int) -> None:
        _call_driver("cuCtxSetLimit", _LIMIT_STACK_SIZE, ctypes.c_size_t(stack))
        _torch().cuda.synchronize()

    def drop(self) -> None:
        """The allocator keeps the memory."""
        self._held.clear()
        _torch().cuda.synchronize()

    def give_back(self) -> None:
        self.drop()
        _torch().cuda.empty_cache()

    def largest_split(self) -> int:
        """Shows whether max_split_size_mb was heeded."""
        return int(_torch().cuda.memory_stats()["max_split_size"])

    def share(self) -> list[float] | None:
        """A tensor's sum as a spawned process left it, and as this one then finds it."""
        if not importlib.import_module("seccomp").refuse_pidfd_getfd():
            return None
        processes = _torch().multiprocessing
        tensor = _torch().ones(1024, 1024, device="cuda")
        sums = processes.get_context("spawn").SimpleQueue()
        processes.spawn(_add_one, args=(tensor, sums))
        return [sums.get(), tensor.sum().item()]

    def leak(self, step: int) -> None:
        while True:
            self.take(step)

    def free_and_total(self) -> list[int]:
        return list(_torch().cuda.mem_get_info())

    def train(self) -> list[float]:
        """The first and last loss of a small network that uses the vendor's main libraries."""
        torch = _torch()
        nn = torch.nn
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, device="cuda"),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * 14 * 14, 4, device="cuda"),
        )
        images = torch.randn(64, 1, 16, 16, device="cuda")
        labels = torch.randint(4, (64,), device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        losses = []
        for _ in range(60):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return [losses[0], losses[-1]]

    def keep_busy(self) -> None:
        torch = _torch()
        square = torch.ones(4096, 4096, device="cuda")

        def multiply() -> None:
            for _ in range(8):
                torch.mm(square, square)
            torch.cuda.synchronize()

        def for_ever() -> None:
            while True:
                multiply()

        multiply()
        threading.Thread(target=for_ever, daemon=True).start()

    def chatter(self) -> None:
        """Keeps a slow start from being taken for a hang."""

        def print_dots() -> None:
            while not self._quiet.wait(0.5):
                print(end=".", flush=True)

        threading.Thread(target=print_dots, daemon=True).start()

    def fall_silent(self) -> None:
        self._quiet.set()

    def mix_devices(self) -> None:
        torch = _torch()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.add(torch.ones(2, device=device), torch.ones(2, device="cpu"))

    def start_child(self, socket_name: str) -> None:
        env = os.environ | {_SOCKET_VARIABLE: socket_name}
        subprocess.Popen([sys.executable, __file__], env=env, start_new_session=True)

    def abort(self) -> None:
        os.abort()


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--describe", action="store_true")
    parser.add_argument("--first", action="append", default=[], metavar="ORDER[:NUMBER]")
    # The other words are there only to make jobs like or unlike each other.
    options, _ = parser.parse_known_args()
    orders = Orders()
    if options.describe:
        print(json.dumps(orders.describe()))
        return
    for first in options.first:
        order, *numbers = first.split(":")
        getattr(orders, order)(*map(int, numbers))
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(os.environ[_SOCKET_VARIABLE])
        for text in line.makefile():
            order, *arguments = json.loads(text)
            line.sendall(json.dumps(getattr(orders, order)(*arguments)).encode() + b"\n")
    if threading.active_count() > 1:
        # The interpreter's shutdown would abort a thread that is inside PyTorch.
        os._exit(0)


if __name__ == "__main__":
    main()
