"""What the guard counts, on the stand-in drivers."""

import random
import subprocess

import pytest
from guarded_job import GUARD, INTERPOSER, OUT_OF_MEMORY

from harness import GIB, MIB

KINDS = {
    "nvidia": "plain pitched managed async async_ptsz pool pool_ptsz virtual",
    "amd": "plain flagged pitched driver_pitched 3d managed async pool virtual",
}
ROUTES = [
    *(("nvidia", route) for route in ("linked", "dlsym", "global", "lookup_v1", "lookup_v2")),
    *(("amd", route) for route in ("linked", "dlsym", "global", "lookup")),
]
HOST = 2
both_vendors = pytest.mark.parametrize("vendor", KINDS)


@pytest.mark.parametrize(("vendor", "route"), ROUTES)
def test_every_kind_is_refused_at_the_cap_and_released_by_its_free(gpus, make_job, vendor, route):
    card = gpus.add(vendor)
    job = make_job(card)
    job.limit(100 * MIB)
    process = job.process(route)
    for refusals, kind in enumerate(KINDS[vendor].split(), start=1):
        first = process.alloc(60 * MIB, kind)
        used = card.used()
        assert process.alloc(42 * MIB, kind) is None, kind
        assert card.used() == used, kind
        second = process.alloc(40 * MIB, kind)
        reading = job.read()
        assert (reading.counted, reading.refusals) == (100 * MIB, refusals), kind
        assert reading.refused_total == 102 * MIB, kind
        process.free(first, kind)
        assert job.read().counted == 40 * MIB, kind
        process.free(second, kind)
        assert job.read().counted == 0, kind


@pytest.mark.parametrize(("vendor", "route"), ROUTES)
def test_free_is_what_the_job_could_get_now_and_the_total_what_it_could_ever_have(
    make_job, vendor, route
):
    job = make_job(vendor=vendor)
    job.limit(1 * GIB, 2 * GIB, 4 * GIB, uncounted=100 * MIB)
    process = job.process(route)
    assert job.process().alloc(200 * MIB)
    assert process("gpu.info()") == [2 * GIB - 300 * MIB, 4 * GIB]
    assert process("gpu.total()") == 4 * GIB
    if vendor == "amd":
        old = 288 if route == "lookup" else 256
        assert process(f"gpu.total_in_properties('hipGetDeviceProperties', {old})") == 4 * GIB
        assert process("gpu.total_in_properties('hipGetDevicePropertiesR0600', 288)") == 4 * GIB


def test_what_neighbours_have_taken_is_never_reported_as_free(gpus, make_job):
    card = gpus.add(total=8 * GIB, context=0)
    card.hold(7 * GIB)
    job = make_job(card)
    process = job.process()
    job.limit(4 * GIB)
    assert process("gpu.info()") == [1 * GIB, 4 * GIB]
    job.limit(1 * GIB, 2 * GIB, 4 * GIB)
    assert process("gpu.info()") == [1 * GIB, 4 * GIB]
    job.limit(4 * GIB, uncounted=5 * GIB)
    assert process("gpu.info()") == [0, 4 * GIB]


def test_uncounted_memory_takes_from_the_budget(job):
    job.limit(100 * MIB, uncounted=30 * MIB)
    process = job.process()
    assert process.alloc(70 * MIB + 1) is None
    assert job.read()[3:6] == (100 * MIB + 1, 70 * MIB + 1, 1)
    assert process.alloc(70 * MIB)
    assert job.read().counted == 70 * MIB


def test_a_reading_tells_of_first_use_and_of_peaks_between_readings(job):
    job.limit(GIB)
    process = job.process()
    process("gpu.info()")
    assert job.read() == (0,) * 8
    kept = process.alloc(10 * MIB)
    process.free(process.alloc(500 * MIB))
    assert job.read() == (10 * MIB, 510 * MIB, 0, 0, 0, 0, True, 1)
    process.free(kept)
    assert [job.read().high_water, job.read().high_water] == [10 * MIB, 0]
    process.end()
    assert job.read() == (0, 0, 0, 0, 0, 0, True, 0)


@both_vendors
def test_what_the_driver_turns_down_is_not_counted(gpus, make_job, vendor):
    job = make_job(gpus.add(vendor, total=GIB))
    job.limit(4 * GIB)
    process = job.process()
    assert process.alloc(2 * GIB) is None
    assert process("gpu.alloc(12345, 'virtual')")[0] == 1
    assert process("gpu.alloc(0)")[0] == {"nvidia": 1, "amd": 0}[vendor]
    assert process("gpu.free(12345)") == 1
    assert process("gpu.free(0)") == 0
    assert job.read()[:6] == (0,) * 6


@both_vendors
def test_absurd_sizes_do_not_wrap_around(make_job, vendor):
    job = make_job(vendor=vendor)
    job.limit(GIB)
    process = job.process()
    for refusals, size in enumerate([2**63, 2**64 - 1], start=1):
        assert process.alloc(size) is None
        assert job.read().refusals == refusals
    assert process.alloc(2**64 * 512 - 512, "pitched") is None
    assert job.read().refusals == 3
    assert job.read().counted == 0


def test_memory_that_the_guard_never_saw_can_be_freed(job):
    job.limit(GIB)
    process = job.process()
    assert process.alloc(MIB)
    process.free(process("gpu.made('cuModuleLoadData', b'4096')"))
    assert job.read().counted == MIB


def test_hip_remembers_a_refusal_as_its_last_error(make_job):
    process = make_job(vendor="amd").process()
    assert process("gpu.call('hipMalloc', byref(out := c_size_t(7)), 1), out.value") == [2, 0]
    assert process("gpu.hipGetLastError(), gpu.hipGetLastError()") == [OUT_OF_MEMORY, 0]


@both_vendors
def test_virtual_memory_counts_until_it_is_released_and_unmapped(make_job, vendor):
    job = make_job(vendor=vendor)
    job.limit(GIB)
    process = job.process()
    size = 2 * MIB

    def call(name, *args, how="call"):
        return process(f"gpu.{how}(gpu.PREFIX + {name!r}, *{args})")

    start = call("MemAddressReserve", 4 * size, 0, 0, 0, how="made")
    for slot in (0, 1, 3):
        handle = process.alloc(size, "virtual")
        assert call("MemMap", start + slot * size, size, 0, handle, 0) == 0
        process.free(handle, "virtual")
    assert job.read().counted == 3 * size
    retained = call("MemRetainAllocationHandle", start + size, how="made")
    assert call("MemUnmap", start, 4 * size) == 0
    assert job.read().counted == size
    process.free(retained, "virtual")
    assert job.read().counted == 0


@both_vendors
def test_host_memory_is_left_alone(make_job, vendor):
    job = make_job(vendor=vendor)
    process = job.process()
    from_pool = {"nvidia": "cuMemAllocFromPoolAsync", "amd": "hipMallocFromPoolAsync"}[vendor]
    handle = process(f"gpu.made(gpu.PREFIX + 'MemCreate', {GIB}, located(0, {HOST}), 0)")
    process.free(handle, "virtual")
    process.free(process(f"gpu.made({from_pool!r}, {GIB}, gpu.pool(0, {HOST}), 0)"), "pool")
    assert job.read() == (0,) * 8


@both_vendors
def test_a_pool_is_charged_once_for_what_it_keeps(gpus, make_job, vendor):
    card = gpus.add(vendor, context=0)
    job = make_job(card)
    job.limit(100 * MIB)
    process = job.process()
    pool = process("gpu.keep_freed_memory()")
    for size in (60, 60, 40, 90):
        process.free(process.alloc(size * MIB, "async"), "async")
        assert job.read().counted == card.used() == max(60, size) * MIB
    assert process(f"gpu.call(gpu.PREFIX + 'MemPoolTrimTo', {pool}, {20 * MIB})") == 0
    assert job.read().counted == card.used() == 20 * MIB
    assert job.read().refusals == 0


@both_vendors
@pytest.mark.parametrize("kind", ["plain", "pool"])
def test_a_pool_gives_up_what_it_keeps_before_anything_is_refused(gpus, make_job, vendor, kind):
    card = gpus.add(vendor, context=0)
    job = make_job(card)
    job.limit(100 * MIB)
    process = job.process()
    process("gpu.keep_freed_memory()")
    process.free(process.alloc(80 * MIB, "async"), "async")
    assert process.alloc(70 * MIB, kind)
    assert job.read().counted == card.used() == 70 * MIB
    assert card.peak() == 80 * MIB


def test_a_pool_that_reserves_in_steps_passes_the_budget_by_less_than_one(gpus, make_job):
    card = gpus.add("nvidia", context=0, pool_step=32 * MIB)
    job = make_job(card)
    job.limit(50 * MIB)
    process = job.process()
    assert process.alloc(MIB, "async")
    assert job.read().counted == card.used() == 32 * MIB
    large = process.alloc(40 * MIB, "async")
    assert job.read().counted == card.used() == 64 * MIB
    assert process.alloc(MIB, "async") is None
    process.free(large, "async")
    assert process.alloc(MIB, "async")
    assert job.read().counted == card.used() == 32 * MIB


@both_vendors
def test_a_destroyed_pool_is_refunded(make_job, vendor):
    job = make_job(vendor=vendor)
    job.limit(GIB)
    process = job.process()
    prefix = {"nvidia": "cuMem", "amd": "hip"}[vendor]
    pool = process("gpu.pool()")
    allocate = prefix + {"nvidia": "Alloc", "amd": "Malloc"}[vendor] + "FromPoolAsync"
    address = process(f"gpu.made({allocate!r}, {MIB}, {pool}, 0)")
    assert process(f"gpu.call('{prefix}FreeAsync', {address}, 0)") == 0
    assert job.read().counted == MIB
    assert process(f"gpu.call(gpu.PREFIX + 'MemPoolDestroy', {pool})") == 0
    assert job.read().counted == 0


def test_a_captured_allocation_belongs_to_its_graph(job):
    process = job.process(LD_PRELOAD=f"{GUARD} {INTERPOSER}")
    assert process.alloc(MIB, "async") is None
    process("setattr(c_int.in_dll(ctypes.CDLL(None), 'capturing'), 'value', 1)")
    assert process.alloc(MIB, "async")
    assert job.read().counted == 0


def test_a_context_takes_its_own_memory_with_it(job):
    job.limit(GIB)
    process = job.process()
    assert process.alloc(2 * MIB)
    context = process("gpu.made('cuCtxCreate_v2', 0, 0)")
    for size, kind in [(4, "plain"), (8, "managed"), (16, "async"), (32, "virtual")]:
        assert process.alloc(size * MIB, kind)
    assert process(f"gpu.call('cuCtxDestroy_v2', {context})") == 0
    assert job.read().counted == (2 + 16 + 32) * MIB


@pytest.mark.parametrize("suffix", ["", "_v2"])
def test_a_primary_context_ends_at_a_reset_or_its_last_release(job, suffix):
    job.limit(GIB)
    process = job.process()
    process("gpu.use(0)")
    assert process.alloc(MIB)
    for left in (MIB, 0):
        assert process(f"gpu.cuDevicePrimaryCtxRelease{suffix}(0)") == 0
        assert job.read().counted == left
    process("gpu.use(0)")
    assert process.alloc(MIB)
    assert process(f"gpu.cuDevicePrimaryCtxReset{suffix}(0)") == 0
    assert job.read().counted == 0


def test_a_hip_reset_frees_only_the_current_device(gpus, make_job):
    job = make_job(gpus.add("amd"), gpus.add("amd"))
    process = job.process()
    for gpu in (0, 1):
        job.limit(GIB, gpu=gpu)
        process(f"gpu.use({gpu})")
        assert process.alloc(MIB)
    assert process("gpu.hipDeviceReset()") == 0
    assert [job.read(0).counted, job.read(1).counted] == [MIB, 0]


@both_vendors
def test_each_gpu_has_its_budget_however_a_process_numbers_them(gpus, make_job, vendor):
    _, *cards = [gpus.add(vendor) for _ in range(3)]
    job = make_job(*cards)
    job.limit(10 * MIB, gpu=0)
    job.limit(GIB, gpu=1)
    for visible in (cards[1].id, "2", "2,1"):
        process = job.process(**{job.visible: visible})
        assert process.alloc(100 * MIB)
    process("gpu.use(1)")
    assert process.alloc(100 * MIB) is None
    assert [job.read(gpu).counted for gpu in (0, 1)] == [0, 300 * MIB]
    assert [job.read(gpu).refusals for gpu in (0, 1)] == [1, 0]


@both_vendors
def test_streams_and_pools_are_charged_where_their_memory_is(gpus, make_job, vendor):
    job = make_job(gpus.add(vendor), gpus.add(vendor))
    job.limit(GIB, gpu=1)
    process = job.process()
    stream = process("gpu.use(1) or gpu.stream()")
    process("gpu.use(0)")
    prefix = {"nvidia": "cuMemAlloc", "amd": "hipMalloc"}[vendor]
    process(f"gpu.made('{prefix}Async', 1, {stream})")
    process(f"gpu.made('{prefix}FromPoolAsync', 2, gpu.pool(1), 0)")
    pool = process("gpu.made(gpu.PREFIX + 'DeviceGetDefaultMemPool', 1)")
    process(f"gpu.made('{prefix}FromPoolAsync', 4, {pool}, 0)")
    process(f"gpu.made(gpu.PREFIX + 'MemCreate', {2 * MIB}, located(1), 0)")
    assert [job.read(gpu).counted for gpu in (0, 1)] == [0, 2 * MIB + 7]


@both_vendors
def test_another_jobs_gpu_is_refused_with_a_reason(gpus, make_job, vendor):
    other = gpus.add(vendor)
    job = make_job(gpus.add(vendor))
    job.limit(GIB)
    process = job.process(stderr=subprocess.PIPE, **{job.visible: other.id})
    assert [process.alloc(MIB), process.alloc(MIB)] == [None, None]
    assert process.communicate()[1].count("a GPU that was not given to this job") == 1


def test_a_card_with_no_uuid_goes_by_its_number(gpus, make_job):
    gpus.add("amd")
    card = gpus.add("amd", id="GPU-XX")
    job = make_job(card)
    job.limit(MIB)
    process = job.process(TRAINSHED_GUARD_GPUS="hip:1", HIP_VISIBLE_DEVICES="1")
    assert process.alloc(MIB)
    assert process.alloc(1) is None


def test_the_count_follows_thousands_of_random_steps(job):
    rng = random.Random(4)
    cap = 3 * GIB
    job.limit(cap)
    process = job.process()
    held = {}
    for step in range(3000):
        if held and rng.random() < 0.35:
            address = rng.choice(list(held))
            process.free(address, held.pop(address)[1])
        else:
            size, kind = rng.randint(1, 3) * 2 * MIB, rng.choice(KINDS["nvidia"].split())
            address = process.alloc(size, kind)
            assert bool(address) == (sum(s for s, _ in held.values()) + size <= cap), step
            if address:
                held[address] = size, kind
        if step % 100 == 0:
            assert job.read().counted == sum(size for size, _ in held.values()), step
    assert job.read().refusals > 0
