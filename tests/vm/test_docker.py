"""The commands of docs/docker.md, under Docker's own engine."""

import re
import shlex

import pytest

from container_host import MARKS
from docker_host import PORT
from harness import GIB, ROOT, Shed, causes
from training import Training

pytestmark = MARKS


def documented(words):
    """The page's first command with these words, for a server of 1 GiB on loopback."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/docker.md").read_text(), re.DOTALL)
    commands = "".join(blocks).replace("\\\n", "").splitlines()
    command = next(command for command in commands if words in command)
    return command.replace("32g", "1g").replace("gpubox.example.org", "127.0.0.1")


def log_in(docker, folder, add_user):
    ann = Shed(folder)
    *start, address, code = shlex.split(docker.run(f"exec 2>/dev/null; {add_user}"))
    assert (start, address) == (["trainshed", "login"], f"127.0.0.1:{PORT}")
    ann.cli("login", docker.address_of(PORT), code)
    return ann


def run_server(docker, volume="trainshed"):
    docker.run(documented("--detach --name").replace("--volume trainshed:", f"--volume {volume}:"))
    docker.wait_healthy("trainshed")


@pytest.fixture
def ann(docker, tmp_path):
    run_server(docker)
    return log_in(docker, tmp_path, documented("user add"))


def test_a_job_resumes_after_a_stop_for_memory_and_in_the_next_container(docker, ann):
    [host] = ann.json("devices")
    assert host["total_bytes"] == GIB
    training = Training(docker, ann, "--memory=128M", "--microbatch=8", attempts=3, hog_mib=300)
    training.wait_for_checkpoint("1")
    training.take_memory()
    training.wait_for_checkpoint("12")

    docker.run(documented("docker rm"))
    run_server(docker)
    assert causes(training.wait()) == ["host_oom", "worker_lost", "none"]
    assert training.last_checkpoint() == "123"


def test_at_the_containers_limit_the_kernel_kills_the_job_and_not_the_server(docker, ann):
    server = ann.server_pid()
    training = Training(docker, ann, "--memory=128M", "--microbatch=8", hog_mib=1500)
    training.wait_for_checkpoint("1")
    worker = training.freeze_worker()
    training.take_memory()
    docker.wait_until("docker inspect --format '{{.State.OOMKilled}}' trainshed | grep true")
    docker.wait_until("ps -o state= -C hog | grep Z")
    docker.run(f"kill -CONT {worker}")

    job = training.wait()
    assert causes(job) == ["host_oom", "none"]
    assert "kernel" in job["attempts"][0]["summary"]
    assert training.last_checkpoint() == "12"
    assert (ann.server_pid(), docker.inspect("trainshed")["RestartCount"]) == (server, 0)


def test_a_backup_is_restored_into_a_new_volume(docker, ann):
    training = Training(docker, ann)
    training.wait_for_checkpoint("1")
    docker.run(documented("docker stop"))
    assert docker.inspect("trainshed")["State"]["ExitCode"] == 0
    docker.run(documented(">trainshed.tar.gz"))
    docker.run("docker rm trainshed; docker volume rm trainshed")

    docker.run(documented("<trainshed.tar.gz"))
    run_server(docker, "restored")
    assert causes(training.wait()) == ["worker_lost", "none"]
    assert training.last_checkpoint() == "12"


def test_docker_restarts_a_server_that_was_killed(docker, ann):
    training = Training(docker, ann)
    training.wait_for_checkpoint("1")
    docker.run("kill -KILL $(pidof trainshed-server)")
    docker.wait_until("docker inspect --format '{{.RestartCount}}' trainshed | grep -x 1")
    docker.wait_healthy("trainshed")
    assert causes(training.wait()) == ["worker_lost", "none"]
    assert training.last_checkpoint() == "12"


def test_a_drained_server_stays_down(docker, ann):
    docker.run(documented("docker update"))
    # The container may end, and take this command with it, before the command has seen that.
    assert docker.attempt(documented("server drain"))[0] in (0, 137)
    assert docker.run("docker wait trainshed") == "0"
    container = docker.inspect("trainshed")
    assert (container["State"]["Status"], container["RestartCount"]) == ("exited", 0)


def test_dockers_own_builder_makes_an_image_that_runs_a_job(docker, archives, tmp_path):
    docker.load(archives.builder())
    docker.load(archives.base())
    docker.pipe(archives.tree(), "(mkdir -p /tmp/tree; tar -xC /tmp/tree)")
    docker.install(ROOT / "deploy/Dockerfile", "/checkout/deploy/Dockerfile")
    build = documented("--build-context").replace("-t trainshed", "-t built")
    docker.run(f"cd /checkout; {build} --build-arg BASE=trainshed-base --build-arg BUILDER=builder")
    docker.run(documented("--detach --name").removesuffix("trainshed") + "built")
    docker.wait_healthy("trainshed")
    ann = log_in(docker, tmp_path, documented("user add"))
    assert ann.cli("run", "--", "echo", "built").stdout == b"built\n"


def test_compose_resumes_a_job_after_a_stop_for_memory_and_after_down(docker, archives, tmp_path):
    docker.load(archives.lab())
    settings = "COMPOSE_PROFILES=cpu MEMORY=1g BIND=0.0.0.0 ADVERTISE=127.0.0.1"
    docker.write("/deploy/.env", settings.replace(" ", "\n"))
    # The guest can reach no registry or index, so the image was built outside.
    up = "cd /deploy; " + documented("compose up").replace("--build", "--no-build")
    docker.run(up)
    ann = log_in(docker, tmp_path, "cd /deploy; docker compose exec lab trainshed user add ann")
    training = Training(docker, ann, "--memory=128M", "--microbatch=8", attempts=3, hog_mib=300)
    training.wait_for_checkpoint("1")
    training.take_memory()
    training.wait_for_checkpoint("12")

    docker.run("cd /deploy; docker compose down")
    assert not docker.run("docker ps --all --quiet")
    docker.run(up)
    assert causes(training.wait()) == ["host_oom", "worker_lost", "none"]
    assert training.last_checkpoint() == "123"

    docker.wait_until("curl --fail http://127.0.0.1:8888/api")
    servers = docker.run("cd /deploy; " + documented("jupyter server list"))
    [token] = re.findall(r"token=(\w+)", servers)
    kernels = docker.run(f"curl -fsS http://127.0.0.1:8888/api/kernelspecs?token={token}")
    assert "Python 3 (Trainshed)" in kernels
    docker.wait_until("docker ps --filter name=lab --filter health=healthy --quiet | grep .")
