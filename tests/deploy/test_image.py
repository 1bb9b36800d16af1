"""deploy/Dockerfile, built around an installed tree and run."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from images import Container, Store

from harness import BIN, ROOT, TIMEOUT, wait_until

pytestmark = [
    pytest.mark.full,
    pytest.mark.release_only,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        os.geteuid() != 0 or platform.freedesktop_os_release()["ID"] != "debian",
        reason="the base image is made by Debian's debootstrap, which needs root",
    ),
]

MAKE_DIGITS = """
import keras, numpy, sklearn.datasets
x, y = sklearn.datasets.load_digits(return_X_y=True)
numpy.save("x.npy", (x / 16).astype("float32"))
numpy.save("y.npy", y)
keras.utils.set_random_seed(1)
layers = [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10, activation="softmax")]
model = keras.Sequential([keras.Input((64,)), *layers])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.save("model.keras")
"""

RUN_CELL = """
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="trainshed", startup_timeout=120)
client.execute_interactive("import os; print('job', os.environ['TRAINSHED_JOB_ID'], os.getcwd())")
manager.shutdown_kernel()
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    yield Store(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def image(store, tree):
    return store.build("trainshed", tree)


class Host:
    """Runs containers that share two volumes, as the Compose file's do."""

    def __init__(self, folder):
        self.log = folder / "log"
        self.state, self.work = folder / "state", folder / "work"
        self.containers = []
        # As Docker fills a new volume from the image.
        for path in (self.state, self.state / "home", self.work):
            path.mkdir()
            os.chown(path, 1000, 1000)

    def run(self, image, *command, health_check=None, user=""):
        volumes = {self.state: "/var/lib/trainshed", self.work: "/work"}
        container = Container(image, volumes, self.log, *command, user=user)
        self.containers.append(container)
        wait_until(lambda: container.passes(health_check or image.config["Healthcheck"]["Test"]))
        return container


@pytest.fixture
def host(tmp_path, descendants):
    host = Host(tmp_path)
    yield host
    for container in host.containers:
        container.kill()
    print(host.log.read_text(errors="replace"))


def test_a_user_logs_in_over_tls_and_trains_a_model(host, image, tmp_path):
    assert list(image.config["Volumes"]) == ["/var/lib/trainshed"]
    container = host.run(image)
    laptop = tmp_path / "laptop"
    laptop.mkdir()

    def trainshed(*args):
        command = [*container.in_its_network, BIN / "trainshed", *args]
        env = {"HOME": str(tmp_path)}
        return subprocess.check_output(command, cwd=laptop, env=env, text=True, timeout=TIMEOUT)

    code = shlex.split(container.exec("trainshed", "user", "add", "alice"))[-1]
    assert "." in code, "it carries no certificate"
    [port] = image.config["ExposedPorts"]
    trainshed("login", f"127.0.0.1:{port.removesuffix('/tcp')}", code)
    assert trainshed("run", "--", "id", "-un") == "alice\n"

    subprocess.run([sys.executable, "-c", MAKE_DIGITS], cwd=laptop, check=True)
    fit = "fit model.keras --x x.npy --y y.npy --epochs 20 --seed 1 --history history.json"
    trainshed(*fit.split(), "--output=trained.keras")
    assert json.loads((laptop / "history.json").read_text())["history"]["accuracy"][-1] > 0.9
    assert (laptop / "trained.keras").exists()


def test_a_user_reads_nothing_of_another_or_of_the_operator(host, image, tmp_path):
    container = host.run(image)

    def run_as(name, script):
        code = shlex.split(container.exec("trainshed", "user", "add", name))[-1]
        env = {"TRAINSHED_SERVER": "127.0.0.1:7411", "TRAINSHED_TOKEN": code}
        command = [*container.in_its_network, BIN / "trainshed", "run", "--", "sh", "-c", script]
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=TIMEOUT)

    container.exec("trainshed", "run", "--", "sh", "-c", 'touch /work/notebook "$HOME/file"')
    run_as("ann", 'touch "$HOME/file"')
    names = ["state/homes/ann/file", "home/file", "state/tls/key.pem", "state/server.sock"]
    paths = ["/work/notebook", *(f"/var/lib/trainshed/{name}" for name in names)]
    script = f"for path in {' '.join(paths)}; do test -r $path && echo $path; done; id -un"
    assert container.exec("sh", "-c", script).split() == [*paths, "root"]
    assert run_as("ann", script).split() == [paths[1], "ann"]
    assert run_as("bob", script).split() == ["bob"]


def test_as_the_charts_user_it_serves_one_user(host, image):
    container = host.run(image, user="1000:1000")
    assert container.exec("trainshed", "run", "--", "id", "-un") == "trainshed\n"
    container.exec("trainshed", "user", "add", "ann")
    assert "without --user" in container.attempt("trainshed", "user", "add", "bob").stderr


def test_it_has_what_gpu_programs_look_for(host, image):
    container = host.run(image)
    script = """
        echo 'int main() { return 0; }' | cc -include stdio.h -x c -o /work/built - && /work/built
        python3 -c 'import ctypes, nvidia; ctypes.CDLL(f"{nvidia.__path__[0]}/cublas/lib/libcublas.so.12")'
        echo "$LD_LIBRARY_PATH"
    """  # noqa: E501
    assert container.exec("trainshed", "run", "--", "sh", "-ec", script) == (
        "/usr/local/nvidia/lib64\n"
    )


def test_a_job_resumes_in_the_next_container_from_a_backup(host, image, tmp_path):
    first = host.run(image)
    script = """
        cd $TRAINSHED_CHECKPOINT_DIR
        if [ ! -e saved ]; then echo step 1 >saved; touch /work/started; sleep 1000; fi
        cat saved
    """
    job = first.exec("trainshed", "submit", "--", "sh", "-c", script).strip()
    wait_until((host.work / "started").exists)
    first.kill()

    archive = tmp_path / "backup.tar"
    subprocess.run(["tar", "-C", host.state, "-cf", archive, "."], check=True)
    shutil.rmtree(host.state)
    host.state.mkdir()
    subprocess.run(["tar", "-C", host.state, "-xf", archive], check=True)

    second = host.run(image)
    second.exec("trainshed", "wait", job)
    attempts = json.loads(second.exec("trainshed", "status", "--json", job))["attempts"]
    assert [attempt["cause"] for attempt in attempts] == ["worker_lost", "none"]
    assert second.exec("trainshed", "logs", "--attempt=2", job) == "step 1\n"


def test_the_health_check_fails_without_a_server_and_starts_none(host, image):
    idle = host.run(image, "sleep", "1000", health_check=["CMD", "true"])
    assert not idle.passes(image.config["Healthcheck"]["Test"])
    assert idle.attempt("trainshed", "list").returncode != 0
    assert not (host.state / "state").exists()


def test_jupyterlab_runs_its_kernel_in_the_servers_container(host, store, tree):
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    image = store.build(
        "lab", tree, f"--target={services['cpu']['build']['target']}", "--build-arg=CUBLAS="
    )
    host.run(image)
    lab = services["lab"]
    health_check = lab["healthcheck"]["test"]
    container = host.run(image, *lab["command"], health_check=health_check, user=lab["user"])
    assert container.exec("python3", "-c", RUN_CELL) == "job 1 /work\n"
