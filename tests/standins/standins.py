"""Steers the stand-in GPU drivers. No result of theirs says anything about a real GPU."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cuda_torch

HERE = Path(__file__).resolve().parent
LIBRARIES = HERE.parents[1] / "build/release/tests/standins"
# Followed by the steps that gpu_job.py lists.
GPU_JOB = [sys.executable, "-SE", str(HERE / "gpu_job.py")]
MIB = 1 << 20
GIB = 1 << 30

# In the order of `Settings` in ledger.h. A tuple lists the choices, with the default first.
_SETTINGS = {
    "vendor": ("nvidia", "amd"),
    "total": 16 * GIB,
    "reserved": 0,  # What the driver keeps of the total.
    "context": 520 * MIB,  # What a process holds before it allocates anything.
    "pool_step": 1,  # A pool reserves whole steps. An H100's are 32 MiB, too coarse for most tests.
    "display": False,
    "utilization": 0,  # In percent. On NVIDIA, -1 is "not supported".
    "utilization_each": 0,  # Added for each process on the card.
    "free_delay_ms": 0,  # How long a dead process's memory stays in use, under no one's name...
    "lists_dead": False,  # ...or, with this, under its own.
    "sizes": ("exact", "unavailable", "zero"),  # What is shown of each process's memory.
    "pids": ("local", "foreign", "hidden"),  # Foreign ones match no process here...
    "shown_pid": 0,  # ...except that the first process is shown as this, if set.
    "wide_records": False,  # The 32-byte process records of early R535 drivers.
    "old_driver": False,  # NVML has no events, second memory query or load by process.
    "mig": False,
    "integrated": False,
    "compute_mode": ("default", "exclusive thread", "prohibited", "exclusive process"),
    "failure": (None, "hang", "error", "crash", "lost"),  # Of measuring. Jobs carry on.
    "init_error": 0,  # What nvmlInit returns. With -1 it hangs.
    "pci_bus": 0,  # By default, in the order in which cards are added.
    # NVIDIA's checkpoint calls. While "busy" a lock times out. The next three are what a checkpoint
    # does: it fails and leaves the process locked, never returns, or leaves the process unusable.
    "parking": ("absent", "works", "busy", "refuses", "hangs", "breaks", "corrupts"),
}


class _Settings(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in _SETTINGS),
        ("id", ctypes.c_char * 48),
        ("model", ctypes.c_char * 64),
    ]


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.parent / f".{path.name}.new"
    part.write_text(f"{text}\n")
    part.replace(path)


class Card:
    """One stand-in GPU. Its settings can be read as attributes, and changed with `set`."""

    def __init__(self, gpus, index, settings):
        self._gpus = gpus
        self._index = index
        vars(self).update({k: v[0] if isinstance(v, tuple) else v for k, v in _SETTINGS.items()})
        self.vendor = settings["vendor"]
        self.pci_bus = index + 3
        if self.vendor == "amd":
            self.id = f"GPU-{0x0AD0_0000_0000_00A0 + index:016x}"
            self.model = "Stand-in AMD GPU"
            self.node = gpus.sysfs / f"class/kfd/kfd/topology/nodes/{index + 1}"
            self.device = gpus.sysfs / f"devices/pci0000:00/0000:{index + 3:02x}:00.0"
        else:
            self.id = f"GPU-{0x57A0D100 + index:08x}-1111-2222-3333-444455556666"
            self.model = "Stand-in NVIDIA GPU"
        self.set(**settings)

    def set(self, **changes):
        assert changes.keys() <= {*_SETTINGS, "id", "model"}, changes
        vars(self).update(changes)
        packed = _Settings(id=self.id.encode(), model=self.model.encode())
        for name, default in _SETTINGS.items():
            value = getattr(self, name)
            setattr(packed, name, default.index(value) if isinstance(default, tuple) else value)
        if self.vendor == "amd":
            self._lay_out_device()
        self._call("configure", ctypes.byref(packed))
        if self.vendor == "amd":
            self._break_device()
            self._lay_out_node()

    def used(self, pid=0):
        """What one process really holds, or all of them, whatever the driver shows."""
        return self._call("used", pid)

    def peak(self):
        return self._call("peak")

    def refusals(self):
        """How often the card itself was too full. The guard's refusals never reach it."""
        return self._call("refusals")

    def fault(self, xid=79):
        """Raises an Xid, or on AMD counts an uncorrectable memory error."""
        if self.vendor == "amd":
            counts = self.device / "ras/umc_err_count"
            _write(counts, f"ue: {int(counts.read_text().split()[1]) + 1}\nce: 0")
        else:
            self._call("raise_xid", xid)

    def hold(self, size, name="other-program", graphics=None):
        """Starts a program that is no job, and returns it once it holds `size` bytes in all.

        With `graphics` as "only" or "too", it is listed among the graphics processes.
        """
        env = os.environ | self._gpus.env | {"CUDA_VISIBLE_DEVICES": self.id}
        env.pop("HIP_VISIBLE_DEVICES", None)
        if graphics:
            env["STANDIN_GRAPHICS"] = graphics
        steps = [f"name={name}", f"alloc={size - self.context}", "print=held", "wait=/dev/stdin"]
        holder = subprocess.Popen(
            [*GPU_JOB, f"vendor={self.vendor}", *steps],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._gpus.holders.append(holder)
        assert holder.stdout.readline() == b"held\n"
        return holder

    def _call(self, name, *args):
        function = getattr(self._gpus.control, f"standin_{name}")
        function.restype = ctypes.c_int64
        return function(self._gpus.ledger, self._index, *args)

    def _lay_out_device(self):
        render = self._gpus.sysfs / f"class/drm/renderD{128 + self._index}"
        if not render.exists():
            render.mkdir(parents=True)
            (render / "device").symlink_to(self.device)
            _write(self._gpus.folder / "dev/dri" / render.name, "")
            (self._gpus.folder / "dev/kfd").touch()
            if not self.integrated:
                _write(self.device / "mem_busy_percent", 0)
            _write(self.device / "ras/umc_err_count", "ue: 0\nce: 0")
        _write(self.device / "mem_info_vram_total", self.total)
        _write(self.device / "product_name", self.model)
        connector = self.device / f"drm/card{self._index}/card{self._index}-DP-1"
        _write(connector / "status", "connected" if self.display else "disconnected")
        _write(connector / "enabled", "enabled" if self.display else "disabled")

    def _break_device(self):
        assert self.failure != "crash", "a file cannot crash its reader"
        used = self.device / "mem_info_vram_used"
        if self.failure == "hang":
            os.mkfifo(used.with_suffix(".fifo"))
            used.with_suffix(".fifo").replace(used)
        elif self.failure:
            used.unlink(missing_ok=True)

    def _lay_out_node(self):
        if self.failure == "lost":
            shutil.rmtree(self.node, ignore_errors=True)
            return
        properties = {
            "cpu_cores_count": 0,
            "simd_count": 240,
            "gfx_target_version": 110000,
            "vendor_id": 0x1002,
            "location_id": (self._index + 3) << 8,
            "domain": 0,
            "drm_render_minor": 128 + self._index,
            "unique_id": 0 if self.id == "GPU-XX" else int(self.id[4:], 16),
        }
        _write(self.node / "gpu_id", 1000 + self._index)
        _write(self.node / "properties", "\n".join(f"{k} {v}" for k, v in properties.items()))


class Gpus:
    """A machine's GPUs, at first none. Programs that have `env` in their environment find them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.sysfs = self.folder / "sys"
        self.lib = self.folder / "lib"
        for made in (self.sysfs, self.lib, self.folder / "dev"):
            made.mkdir(parents=True)
        self.env = {"STANDIN_GPUS": str(self.folder), "LD_LIBRARY_PATH": str(self.lib)}
        self.cards = []
        self.holders = []
        self.control = ctypes.CDLL(LIBRARIES / "libstandin_control.so")
        assert self.control.standin_settings_size() == ctypes.sizeof(_Settings)
        self.control.standin_open.restype = ctypes.c_void_p
        self.ledger = ctypes.c_void_p(self.control.standin_open(os.fsencode(self.folder)))
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, daemon=True)
        self._sweeper.start()

    def add(self, vendor="nvidia", total=16 * GIB, **settings):
        """Adds a card, and installs its vendor's driver."""
        if vendor == "amd":
            self._install("libamdhip64.so", "libamdhip64.so.6")
            kfd = self.sysfs / "class/kfd/kfd"
            (kfd / "proc").mkdir(parents=True, exist_ok=True)
            _write(kfd / "topology/nodes/0/gpu_id", 0)
            _write(kfd / "topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0")
        else:
            self._install("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
            (self.sysfs / "module/nvidia").mkdir(parents=True, exist_ok=True)
        card = Card(self, len(self.cards), {"vendor": vendor, "total": total, **settings})
        self.cards.append(card)
        return card

    def install_torch(self):
        """Gives programs PyTorch's unchanged CUDA wheel, on stand-ins for NVIDIA's libraries.

        Its allocators are real, but its kernels compute nothing and the GPU reads as zeros.
        """
        wheel = cuda_torch.wheel()
        self._install(cuda_torch.RUNTIME)
        cuda_torch.fill_in(wheel, self.lib)
        self.env["PYTHONPATH"] = str(wheel)

    def serve(self, shed, *server_flags):
        """Starts the server of a `harness.Shed` on these GPUs, which its jobs then find too."""
        shed.env |= self.env | {"TRAINSHED_GPUS": "all"}
        shed.start("--sysfs", self.sysfs, *server_flags)

    def close(self):
        for holder in self.holders:
            with holder:
                holder.kill()
        self._closed.set()
        self._sweeper.join()

    def _install(self, *names):
        for name in names:
            if not (self.lib / name).exists():
                (self.lib / name).symlink_to(LIBRARIES / name)

    def _sweep(self):
        # Nothing else would take a dead process out of AMD's files.
        while not self._closed.wait(0.02):
            for card in self.cards:
                if card.vendor == "amd":
                    card.used()
