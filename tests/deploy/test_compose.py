"""The Compose file, as Compose itself reads it. No container is started."""

import json
import re
import subprocess

import pytest

from harness import GIB, ROOT, dev

pytestmark = pytest.mark.release_only

FILE = ROOT / "deploy/compose.yaml"


@pytest.fixture(scope="module")
def program():
    return dev("exec", "deploy", "sh", "-c", "command -v docker-compose")


@pytest.fixture
def config(program, tmp_path):
    def config(profile, file=FILE, **variables):
        flags = [f"--file={file}", "--env-file=/dev/null", f"--profile={profile}"]
        return subprocess.run(
            [program, *flags, "config", "--format=json"],
            env={"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"} | variables,
            capture_output=True,
            text=True,
            check=False,
        )

    return config


def services(result):
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("profile", ["cpu", "nvidia", "amd"])
def test_a_profile_is_one_server_with_jupyterlab_beside_it(config, profile):
    found = services(config(profile))
    assert found.keys() == {profile, "lab"}
    server, lab = found[profile], found["lab"]
    assert (lab["image"], lab["volumes"]) == (server["image"], server["volumes"])
    assert lab["depends_on"][profile]["condition"] == "service_healthy"
    assert int(server["shm_size"]) == int(server["mem_limit"]) == 16 * GIB
    assert {port["host_ip"] for port in server["ports"] + lab["ports"]} == {"127.0.0.1"}
    assert not server.get("pid")
    assert (server.get("user"), lab["user"]) == (None, "1000:1000")

    build = server["build"]
    dockerfile = (ROOT / build["context"] / build["dockerfile"]).read_text()
    assert re.search(rf"^FROM .* AS {build['target']}$", dockerfile, re.MULTILINE)
    assert build["args"].keys() <= set(re.findall(r"^ARG (\w+)", dockerfile, re.MULTILINE))

    reserved = server.get("deploy", {}).get("resources", {}).get("reservations", {})
    drivers = [device["driver"] for device in reserved.get("devices", [])]
    assert drivers == (["nvidia"] if profile == "nvidia" else [])
    devices = [device["source"] for device in server.get("devices", [])]
    assert devices == (["/dev/kfd", "/dev/dri"] if profile == "amd" else [])


def test_variables_reach_the_server(config):
    chosen = {"MEMORY": "48g", "RENDER_GROUP": "109", "ADVERTISE": "box", "PID_MODE": "host"}
    server = services(config("amd", **chosen))["amd"]
    assert int(server["shm_size"]) == int(server["mem_limit"]) == 48 * GIB
    assert (server["group_add"], server["pid"]) == (["109"], "host")
    assert server["environment"] == {"TRAINSHED_ADVERTISE": "box"}


def test_compose_refuses_a_broken_copy(config, tmp_path):
    broken = tmp_path / "compose.yaml"
    broken.write_text(FILE.read_text().replace("shm_size", "shm_bytes"))
    result = config("cpu", broken)
    assert result.returncode != 0
    assert "shm_bytes" in result.stderr
