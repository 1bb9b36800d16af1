"""GPUs as the real scheduler counts them, with the real guard on the stand-in drivers."""

import pytest
from cluster import Release
from cluster.pod_inputs import quantity
from pods import in_pool, pod_of, waits_for

from harness import GIB, Shed, causes
from standins import GPU_JOB, HERE, LIBRARIES

pytestmark = [pytest.mark.full, pytest.mark.release_only]


def with_driver(gpus):
    """A pod's spec that does what a device plug-in would."""
    folders = {"card": gpus.folder, "driver": LIBRARIES, "job": HERE}
    container = {
        "name": "job",
        "env": [{"name": name, "value": value} for name, value in gpus.env.items()],
        "volumeMounts": [{"name": k, "mountPath": str(v)} for k, v in folders.items()],
    }
    volumes = [{"name": k, "hostPath": {"path": str(v)}} for k, v in folders.items()]
    return {"containers": [container], "volumes": volumes}


def limits(release, job_id, attempt=1):
    return pod_of(release, job_id, attempt)["spec"]["containers"][0]["resources"]["limits"]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_whole_gpus_go_to_one_job_at_a_time(cluster, gpus, tmp_path, vendor):
    resource = f"{vendor}.com/gpu"
    taint = {"key": resource, "effect": "NoSchedule"}
    cluster.add_node(vendor, resources={resource: 2}, labels={"pool": vendor}, taints=[taint])
    for _ in range(2):
        gpus.add(vendor, 16 * GIB)
    shed = Shed(tmp_path)
    values = in_pool(vendor, with_driver(gpus), gpus=vendor, gpuMemory="16Gi")
    with Release(cluster, values, security="privileged") as release:
        release.login(shed, "alice")
        steps = ("alloc=1G", "device=1", "alloc=3G", "print=held", f"wait={gpus.folder}/go")
        both = shed.submit("--gpus=2", "--", *GPU_JOB, *steps)
        shed.wait_for_output(both, "held")
        assert limits(release, both)[resource] == "2"
        capped = shed.submit("--gpu-memory=2G", "--", *GPU_JOB, "alloc=3G")
        waits_for(shed, capped, f"Insufficient {resource}")
        (gpus.folder / "go").touch()
        [attempt] = shed.wait(both)["attempts"]
        assert [gpu["peak_bytes"] for gpu in attempt["devices"]] == [1 * GIB, 3 * GIB]
        assert causes(shed.wait(capped)) == ["device_oom"]


def test_each_node_of_a_gang_has_its_gpus_and_the_fullest_is_recorded(cluster, gpus, tmp_path):
    for number in range(2):
        cluster.add_node(f"pair-{number}", resources={"nvidia.com/gpu": 2}, labels={"pool": "pair"})
        gpus.add("nvidia", 16 * GIB)
    shed = Shed(tmp_path)
    values = in_pool("pair", with_driver(gpus), gpus="nvidia", gpuMemory="16Gi")
    with Release(cluster, values, security="privileged") as release:
        release.login(shed, "alice", "--max-gpus=4")
        refused = shed.cli("submit", "--nodes=3", "--gpus=2", "true", check=False)
        assert b"it asks for 6 GPUs, and its owner's quota is 4" in refused.stderr
        script = 'echo $PET_NPROC_PER_NODE ${RANK-none}; exec "$@" alloc=$((NODE_RANK + 1))G'
        job = shed.wait(shed.submit("--nodes=2", "--gpus=2", "sh", "-c", script, "sh", *GPU_JOB))
        assert shed.logs(job["id"]).stdout.startswith(b"2 none\n")
        [attempt] = job["attempts"]
        assert [rank["peak_gpu_bytes"] for rank in attempt["ranks"]] == [1 * GIB, 2 * GIB]
        assert attempt["devices"][0]["peak_bytes"] == 2 * GIB


def test_through_hami_a_job_asks_for_the_size_that_was_measured(cluster, gpus, tmp_path):
    offered = {"nvidia.com/gpu": 10, "nvidia.com/gpumem": 16384}
    cluster.add_node("hami", resources=offered, labels={"pool": "hami"})
    gpus.add("nvidia", 16 * GIB)
    shed = Shed(tmp_path)
    values = in_pool("hami", with_driver(gpus), gpus="nvidia", gpuMemory="16Gi", gpuSharing="hami")
    with Release(cluster, values, security="privileged") as release:
        release.login(shed, "alice")
        go, size = gpus.folder / "go", gpus.folder / "size"
        script = f'exec "$@" alloc=$(cat {size}) print=held wait={go}'

        def run(gibibytes, attempt=1):
            go.unlink(missing_ok=True)
            size.write_text(f"{gibibytes}G")
            job_id = shed.submit("--", "sh", "-c", script, "sh", *GPU_JOB)
            shed.wait_for_output(job_id, "held")
            asked = limits(release, job_id, attempt).get("nvidia.com/gpumem")
            go.touch()
            return asked and quantity(asked), causes(shed.wait(job_id))

        assert run(3) == (None, ["none"])
        assert run(3) == (3072 + 112 + 1024, ["none"])
        assert run(8, attempt=2) == (8192 + 192 + 1024, ["device_oom", "none"])
