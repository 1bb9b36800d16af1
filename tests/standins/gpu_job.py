"""A job for the stand-in drivers. It takes the steps on its command line in turn.

vendor=nvidia|amd   which driver to use; by default the first that shows a device
device=N            go on with that device
context             only make the context, as any other use of the device also does
alloc=SIZE[:ROUTE]  allocate as PyTorch does: ask twice, then die in its words. SIZE is bytes, or
                    ends in K, M or G. ROUTE is plain, pitched, managed, async, pool, virtual, or
                    unseen, which the guard cannot count
try=SIZE[:ROUTE]    ask once, print "allocated" or "refused", and go on
leak=SIZE[:ROUTE]   allocate SIZE every 20 ms, until refused
fit=SIZE[:ROUTE]    ask twice, halving SIZE until it is granted, and print "fitted BYTES"
compute             keep the GPU busy, for ever
free                free the latest allocation
share               make the latest allocation one that other processes can open, on NVIDIA
devices             print "devices" and the ID of each visible one
info                print "free BYTES total BYTES"
env=NAME            print "NAME=VALUE", or "NAME is unset"
print=TEXT          print a line
name=NAME           rename the process
touch=PATH          make a file
wait=PATH           wait until the file exists, and read it to its end, as a Gate needs
sleep=SECONDS

A step written as N@STEP is taken only in attempt N. Other arguments that start with - are ignored.
"""

import ctypes
import os
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p

OUT_OF_MEMORY = 2
PITCH = 512
_PR_SET_NAME = 15


class OutOfMemoryError(RuntimeError):
    __module__ = "torch"


def check(code):
    if code != 0:
        raise RuntimeError(f"the GPU driver failed with code {code}")


def located_on(device):
    """How the properties of a pool and of physical memory begin, for both vendors."""
    return (c_int * 32)(1, 0, 1, device)


class Cuda:
    """Finds every function as the CUDA runtime does."""

    name = "CUDA"
    launcher = "LaunchKernel"

    def __init__(self):
        self._lookup = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        self.device = 0
        self._contexts = {}

    def __call__(self, name, *args):
        function = c_void_p()
        check(self._lookup(f"cu{name}".encode(), byref(function), 12000, c_size_t(0), None))
        return ctypes.CFUNCTYPE(c_int)(function.value)(*args)

    def ids(self):
        count = c_int()
        if self("Init", 0) == 0:
            check(self("DeviceGetCount", byref(count)))
        for device in range(count.value):
            uuid = ctypes.create_string_buffer(16)
            check(self("DeviceGetUuid", uuid, device))
            text = uuid.raw.hex()
            yield f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"

    def enter(self):
        if self.device not in self._contexts:
            context = c_void_p()
            if code := self("DevicePrimaryCtxRetain", byref(context), self.device):
                return code
            self._contexts[self.device] = context
        return self("CtxSetCurrent", self._contexts[self.device])

    def routes(self, size, out):
        return {
            "plain": ("MemAlloc", out, size),
            "pitched": ("MemAllocPitch", out, *pitched(size), 4),
            "managed": ("MemAllocManaged", out, size, 1),
            "async": ("MemAllocAsync", out, size, None),
            "pool": ("MemAllocFromPoolAsync", out, size),
        }

    def free(self, address, route):
        if route in ("async", "pool"):
            return self("MemFreeAsync", address, None) or self("StreamSynchronize", None)
        return self("MemFree", address)


class Hip:
    name = "HIP"
    launcher = "ModuleLaunchKernel"

    def __init__(self):
        self._library = ctypes.CDLL("libamdhip64.so.6")
        self.device = 0

    def __call__(self, name, *args):
        return getattr(self._library, f"hip{name}")(*args)

    def ids(self):
        count = c_int()
        self("GetDeviceCount", byref(count))
        for device in range(count.value):
            uuid = ctypes.create_string_buffer(16)
            check(self("DeviceGetUuid", uuid, device))
            yield f"GPU-{uuid.value.decode()}"

    def enter(self):
        return self("SetDevice", self.device) or self("Free", None)

    def routes(self, size, out):
        return {
            "plain": ("Malloc", out, size),
            "pitched": ("MallocPitch", out, *pitched(size)),
            "managed": ("MallocManaged", out, size, 1),
            "async": ("MallocAsync", out, size, None),
            "pool": ("MallocFromPoolAsync", out, size),
        }

    def free(self, address, route):
        if route in ("async", "pool"):
            return self("FreeAsync", address, None) or self("StreamSynchronize", None)
        return self("Free", address)


def pitched(size):
    return byref(c_size_t()), c_size_t(PITCH), c_size_t(size.value // PITCH)


def parse_request(text):
    size, _, route = text.partition(":")
    shift = {"K": 10, "M": 20, "G": 30}.get(size[-1])
    return int(float(size[:-1]) * (1 << shift)) if shift else int(size), route or "plain"


class Job:
    def __init__(self):
        self._kinds = [Cuda, Hip]
        self._driver = None
        self._held = []

    def _find_driver(self):
        for kind in [] if self._driver else self._kinds:
            try:
                driver = kind()
            except OSError:
                continue
            if list(driver.ids()):
                self._driver = driver
                break
        return self._driver

    def _enter(self):
        driver = self._find_driver()
        if not driver:
            raise RuntimeError("No CUDA GPUs are available")
        code = driver.enter()
        if code == OUT_OF_MEMORY:
            raise RuntimeError(f"{driver.name} error: out of memory")
        check(code)
        return driver

    def _ask(self, size, route):
        driver = self._enter()
        address = c_void_p()
        if route == "unseen":
            code = driver("ModuleLoadData", byref(address), str(size).encode())
        elif route == "virtual":
            where = located_on(driver.device)
            code = driver("MemCreate", byref(address), c_size_t(size), where, c_size_t(0))
        else:
            call = driver.routes(c_size_t(size), byref(address))[route]
            if route == "pool":
                pool = c_void_p()
                check(driver("MemPoolCreate", byref(pool), located_on(driver.device)))
                call += (pool, None)
            code = driver(*call)
        if code == OUT_OF_MEMORY:
            return False
        check(code)
        self._held.append((address, route))
        return True

    def _memory(self):
        free, total = c_size_t(), c_size_t()
        check(self._enter()("MemGetInfo", byref(free), byref(total)))
        return free.value, total.value

    def do_vendor(self, vendor):
        self._kinds = [{"nvidia": Cuda, "amd": Hip}[vendor]]

    def do_device(self, number):
        self._find_driver().device = int(number)

    def do_context(self, _):
        self._enter()

    def do_alloc(self, request):
        size, route = parse_request(request)
        if self._ask(size, route) or self._ask(size, route):
            return
        free, total = self._memory()
        raise OutOfMemoryError(
            f"{self._driver.name} out of memory. Tried to allocate {size / 2**30:.2f} GiB. "
            f"GPU {self._driver.device} has a total capacity of {total / 2**30:.2f} GiB "
            f"of which {free / 2**20:.2f} MiB is free."
        )

    def do_try(self, request):
        self.do_print("allocated" if self._ask(*parse_request(request)) else "refused")

    def do_fit(self, request):
        size, route = parse_request(request)
        while not (self._ask(size, route) or self._ask(size, route)):
            size //= 2
        self.do_print(f"fitted {size}")

    def do_compute(self, _):
        while True:
            self.launch()
            time.sleep(0.2)

    def launch(self):
        driver = self._enter()
        check(driver(driver.launcher, *[None] * 11))

    def do_leak(self, request):
        while True:
            self.do_alloc(request)
            time.sleep(0.02)

    def do_free(self, _):
        address, route = self._held.pop()
        special = {"unseen": "ModuleUnload", "virtual": "MemRelease"}.get(route)
        check(self._driver(special, address) if special else self._driver.free(address, route))

    def do_share(self, _):
        check(self._driver("IpcGetMemHandle", ctypes.create_string_buffer(64), self._held[-1][0]))

    def do_devices(self, _):
        driver = self._find_driver()
        self.do_print(" ".join(["devices", *(driver.ids() if driver else [])]))

    def do_info(self, _):
        self.do_print("free {} total {}".format(*self._memory()))

    def do_env(self, name):
        self.do_print(f"{name}={os.environ[name]}" if name in os.environ else f"{name} is unset")

    def do_print(self, text):
        print(text, flush=True)

    def do_name(self, name):
        ctypes.CDLL(None).prctl(_PR_SET_NAME, os.fsencode(name), 0, 0, 0)

    def do_touch(self, path):
        open(path, "a").close()

    def do_wait(self, path):
        while not os.path.exists(path):
            time.sleep(0.02)
        with open(path, "rb") as file:
            file.read()

    def do_sleep(self, seconds):
        time.sleep(float(seconds))


def main():
    job = Job()
    for step in sys.argv[1:]:
        head, _, value = step.partition("=")
        attempt, _, verb = head.rpartition("@")
        if not step.startswith("-") and attempt in ("", os.environ.get("TRAINSHED_ATTEMPT")):
            getattr(job, f"do_{verb}")(value)


if __name__ == "__main__":
    main()
