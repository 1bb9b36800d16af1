"""The guard as a guest in other people's programs."""

import json
import re
import subprocess
import sys

import pytest
from guarded_job import FIXTURES, GUARD, INTERPOSER, OUT_OF_MEMORY, Job

from harness import GIB, MIB, dev


def readelf(*options):
    return dev("exec", "build", "x86_64-conda-linux-gnu-readelf", "--wide", *options, GUARD)


def test_it_needs_only_the_c_library_and_exports_only_hooks():
    dynamic = readelf("--dynamic")
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic))
    assert {"libc.so.6"} <= needed <= {"libc.so.6", "libdl.so.2"}
    assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic)
    rows = [line.split() for line in readelf("--dyn-syms").splitlines() if " GLOBAL " in line]
    assert not [row[7] for row in rows if row[6] == "UND" and "@GLIBC_2" not in row[7]]
    defined = {row[7] for row in rows if row[6] != "UND"}
    assert {"cuGetProcAddress_v2", "cuMemAlloc_v2", "hipMalloc"} <= defined
    assert {name for name in defined if not re.match("(cu|hip)[A-Z]", name)} == {"dlsym", "setenv"}


def test_a_process_that_uses_no_gpu_is_as_it_would_be(job):
    script = """
import ctypes, os
here = ctypes.CDLL(None)
print([hasattr(here, name) for name in ("cuMemAlloc_v2", "hipMalloc", "cuserid", "hcreate", "no")])
print(sorted(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))
print([name in open("/proc/self/maps").read() for name in ("/account", "libcuda", "libamdhip")])
try:
    here.cuMemAlloc_v2
except AttributeError as error:
    print(str(error).split(": ", 1)[1])
"""
    command = [sys.executable, "-SEc", script]
    assert job.run(*command) == job.run(*command, LD_PRELOAD="")
    assert job.read() == (0,) * 8


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize("route", ["linked", "dlsym"])
def test_without_an_account_every_call_goes_through(gpus, make_job, vendor, route):
    job = make_job(vendor=vendor)
    del job.env["TRAINSHED_GUARD_ACCOUNT"]
    process = job.process(route, stderr=subprocess.PIPE)
    process.free(process.alloc(GIB))
    assert process("gpu.total()") == gpus.cards[0].total
    assert process.communicate()[1] == ""


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "No such file"), ("text", "not a tally of this version")]
)
def test_an_unusable_tally_is_named_once_and_the_program_runs(job, tmp_path, content, reason):
    other = tmp_path / "other"
    if content:
        other.write_text(content)
    process = job.process("linked", stderr=subprocess.PIPE, TRAINSHED_GUARD_ACCOUNT=str(other))
    assert process.alloc(MIB)
    assert process.alloc(MIB)
    (line,) = process.communicate()[1].splitlines()
    assert f"not guarded: cannot use {other}: " in line
    assert reason in line


@pytest.mark.parametrize("preload", [f"{GUARD} {INTERPOSER}", f"{INTERPOSER} {GUARD}"], ids="><")
def test_another_preloaded_library_keeps_working(job, preload):
    job.limit(100 * MIB)
    process = job.process("linked", LD_PRELOAD=preload)
    calls = "c_int.in_dll(ctypes.CDLL(None), 'interposed_calls').value"
    before = process(calls)
    assert process("os.getppid()") > 0
    assert process.alloc(60 * MIB)
    assert process(calls) == before + 2
    assert process.alloc(60 * MIB) is None
    assert job.read().counted == 60 * MIB


def test_a_lookup_that_gives_no_export_is_still_guarded(job):
    job.limit(100 * MIB)
    process = job.process("lookup_v2", LD_PRELOAD=f"{GUARD} {INTERPOSER}")
    assert process.alloc(60 * MIB, "managed")
    assert process.alloc(60 * MIB, "managed") is None
    assert job.read().counted == 60 * MIB


def test_a_lookup_of_another_signature_gets_the_drivers_own_answer(job):
    process = job.process()

    def look_up(name, version):
        call = (
            f"gpu.call('cuGetProcAddress_v2', {name!r}, byref(out := c_size_t()), {version}, 0, 0)"
        )
        return process(f"{call}, out.value")

    def export(name):
        return process(f"ctypes.cast(gpu.library[{name!r}], c_void_p).value")

    assert look_up(b"cuMemAlloc", 2000) == [0, export("cuMemAlloc")]
    assert look_up(b"cuCtxGetDevice", 13000) == [0, export("cuCtxGetDevice_v2")]
    assert look_up(b"cuMemAllocAsync", 10000) == [0, 0]
    assert look_up(b"cuMemAlloc", 99000) == [1, 0]


def test_cuda_bindings_allocates_and_is_refused_at_the_cap(job):
    script = """
import json
from cuda.bindings import driver as cu
cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(0)[1])[1])
stream = cu.cuStreamCreate(0)[1]
properties = cu.CUmemAllocationProp()
properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
size = 60 << 20
for allocate, free in [
    (lambda: cu.cuMemAlloc(size), cu.cuMemFree),
    (lambda: cu.cuMemAllocManaged(size, 1), cu.cuMemFree),
    (lambda: cu.cuMemAllocAsync(size, stream), lambda held: cu.cuMemFreeAsync(held, stream)),
    (lambda: cu.cuMemCreate(size, properties, 0), cu.cuMemRelease),
]:
    code, held = allocate()
    print(json.dumps([code.name, allocate()[0].name, *cu.cuMemGetInfo()[1:], free(held)[0].name]))
"""
    job.limit(100 * MIB)
    row = ["CUDA_SUCCESS", "CUDA_ERROR_OUT_OF_MEMORY", 40 * MIB, 100 * MIB, "CUDA_SUCCESS"]
    for per_thread in "01":
        said = job.run(
            *(sys.executable, "-c", script),
            PYTHONPATH=dev("data", "cuda-bindings"),
            CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread,
        )
        assert list(map(json.loads, said.splitlines())) == [row] * 4
    assert job.read()[:6] == (0, 60 * MIB, 0, 120 * MIB, 60 * MIB, 8)


def test_a_program_linked_to_the_real_hip_runtime_reaches_the_hooks(tmp_path):
    with Job(tmp_path, ["GPU-" + "a" * 16], {}, "amd") as job:
        job.limit(GIB)

        def codes(size, *preload):
            said = job.run(
                FIXTURES / "guard_real_hip", size, LD_PRELOAD=" ".join(map(str, preload))
            )
            return list(map(int, said.split()))

        # No GPU has that ID, so the runtime has none, and says so to every call that reaches it.
        unguarded = codes(2 * MIB)
        assert not {0, OUT_OF_MEMORY} & set(unguarded)
        assert codes(2 * MIB, GUARD) == codes(2 * MIB, GUARD, INTERPOSER) == unguarded
        assert job.read().touched
        assert codes(2 * GIB, GUARD, INTERPOSER) == [OUT_OF_MEMORY] * 5
        assert job.read()[:6] == (0, 0, 0, 2 * GIB, 2 * GIB, 5)


def test_the_real_cuda_runtime_finds_the_driver_through_the_guard(job):
    # It asks the driver's own handle, so the interposer hears only what the guard passes on.
    def lookups(preload):
        return job.run(
            FIXTURES / "guard_real_cudart", LD_PRELOAD=preload, PRINT_LOOKUPS="1"
        ).split()

    assert lookups(str(INTERPOSER)) == []
    assert {"cuMemAlloc", "cuMemAllocAsync", "cuMemFree"} <= set(lookups(f"{GUARD} {INTERPOSER}"))


GRADIENTS = {
    "torch": "import torch; x = torch.tensor([1., 2.], requires_grad=True); "
    "(x @ x).backward(); gradient = x.grad; gpus = torch.cuda.device_count()",
    "tensorflow": "import tensorflow as tf; x = tf.Variable([1., 2.])\n"
    "with tf.GradientTape() as tape: y = tf.reduce_sum(x * x)\n"
    "gradient = tape.gradient(y, x).numpy(); gpus = len(tf.config.list_physical_devices('GPU'))",
    "jax": "import jax; gradient = jax.jit(jax.grad(lambda x: x @ x))(jax.numpy.array([1., 2.])); "
    "gpus = sum(device.platform != 'cpu' for device in jax.devices())",
}


@pytest.mark.release_only
@pytest.mark.parametrize("framework", GRADIENTS)
def test_a_real_framework_runs_on_the_cpu_with_the_guard_loaded(job, framework):
    report = "print(gradient.tolist(), gpus, 'trainshed-guard' in open('/proc/self/maps').read())"
    assert (
        job.run(sys.executable, "-c", f"{GRADIENTS[framework]}\n{report}") == "[2.0, 4.0] 0 True\n"
    )
    assert job.read() == (0,) * 8
