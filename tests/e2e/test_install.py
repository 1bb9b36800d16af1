"""An installed tree stands alone."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness import MIB, ROOT, Shed, causes, dev
from standins import GPU_JOB

pytestmark = pytest.mark.release_only

# The frameworks environment, which runs the tests, is CACHE/environments/NAME.
CACHE = Path(sys.prefix).resolve().parents[1]
C_LIBRARY = re.compile(r"(ld-linux.*|ld|lib(c|m|dl|rt|pthread|resolv|util|nss_\w+))(-[\d.]+)?\.so")


@pytest.fixture
def installed(tree, tmp_path, descendants):
    shed = Shed(tmp_path, tree / "bin")
    kept = ("TRAINSHED_HOME", "TRAINSHED_GPUS", "XDG_CONFIG_HOME")
    shed.env = {name: shed.env[name] for name in kept}
    shed.env["PATH"] = f"{tree}/bin:/usr/bin:/bin"
    yield shed
    shed.close()


def test_it_runs_a_job_with_the_checkout_and_the_cache_hidden(installed):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode != 0:
        pytest.skip("this host allows no user namespaces")
    script = """
        for folder; do mount -t tmpfs hidden "$folder"; done
        trainshed run -- sh -c 'echo trained > "$TRAINSHED_OUTPUT_DIR/model"'
        trainshed fetch 1 results
        trainshed server stop
    """
    hide = ["unshare", "-Urm", "sh", "-ec", script, "sh", CACHE, ROOT]
    subprocess.run(hide, env=installed.env, cwd=installed.workdir, check=True)
    assert (installed.workdir / "results/model").read_text() == "trained\n"


def test_it_loads_only_its_own_libraries_and_the_c_library(installed, tree, tmp_path):
    decoys = tmp_path / "decoys"
    decoys.mkdir()
    for library in (tree / "lib/trainshed").iterdir():
        (decoys / library.name).write_text("not a library")
    installed.env["LD_LIBRARY_PATH"] = str(decoys)

    worker = installed.cli("run", "--", "sh", "-c", "cat /proc/$PPID/maps").stdout.decode()
    server = Path(f"/proc/{installed.server_pid()}/maps").read_text()
    for maps in (worker, server):
        loaded = set(map(Path, re.findall(r" (/.*\.so[.\d]*)$", maps, re.MULTILINE)))
        foreign = {path for path in loaded if not path.is_relative_to(tree)}
        assert loaded > foreign
        assert [path for path in foreign if not C_LIBRARY.match(path.name)] == []


def test_nothing_of_it_but_the_tracer_reaches_a_job(installed, tree):
    output = installed.cli("run", "--", "env", "-0").stdout.decode()
    variables = dict(entry.split("=", 1) for entry in output.split("\0") if entry)
    assert variables.pop("PATH") == installed.env["PATH"]
    assert len(re.split("[: ]", variables.pop("LD_PRELOAD"))) == 1
    assert not [name for name in variables if name.startswith(("LD_", "CONDA", "GRPC"))]
    for folder in (tree, CACHE):
        assert not [value for value in variables.values() if str(folder) in value]
    maps = installed.cli("run", "--", "cat", "/proc/self/maps").stdout.decode()
    assert set(re.findall(f"{re.escape(str(tree))}.*/(.*)", maps)) == {"libtrainshed-tracer.so"}


def test_its_guard_needs_only_the_c_library_and_holds_a_job_to_its_cap(installed, tree, gpus):
    [guard] = (tree / "lib/trainshed").glob("*guard*.so")
    dynamic = dev("exec", "build", "x86_64-conda-linux-gnu-readelf", "--dynamic", guard)
    assert not re.search("RPATH|RUNPATH", dynamic)
    assert all(map(C_LIBRARY.match, re.findall(r"Shared library: \[(.*)\]", dynamic)))
    gpus.add()
    gpus.serve(installed)
    job = installed.cli("run", "--gpu-memory=1G", "--", *GPU_JOB, "env=LD_PRELOAD", "try=2G")
    assert job.stdout.decode().splitlines()[1] == "refused"
    assert str(ROOT / "build") not in job.stdout.decode()


def test_it_carries_no_vendors_gpu_library(tree):
    vendors = re.compile(r"lib(cu[a-z]+|nv[a-z-]+|amdhip64|hip[a-z]+|hsa-.*|roc[a-z]+)\.so")
    names = {path.name for path in tree.rglob("*.so*")} - {"libcurl.so.4"}
    assert [name for name in names if vendors.match(name) and "rocksdb" not in name] == []


def test_installing_again_leaves_a_running_job_alone(installed, tree, gate):
    job_id = installed.submit(*gate.command)
    gate.wait_for_job()
    dev("install", tree)
    later = installed.submit("--", "true")
    gate.open()
    for job in map(installed.wait, (job_id, later)):
        assert causes(job) == ["none"]


def test_it_carries_the_licences(tree):
    docs = tree / "share/doc/trainshed"
    assert (docs / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    packages = {folder.name: folder for folder in (docs / "third-party").iterdir()}
    assert {"cli11", "libabseil", "libgrpc", "libstdcxx", "openssl", "rocksdb"} <= packages.keys()
    for folder in packages.values():
        assert [file for file in folder.iterdir() if file.name != "PACKAGE"], folder


@pytest.mark.full
def test_the_package_is_small_and_runs(tmp_path, descendants):
    archive = Path(dev("package"))
    assert archive.stat().st_size < 60 * MIB
    with tarfile.open(archive) as content:
        content.extractall(tmp_path / "unpacked", filter="data")
    [top] = (tmp_path / "unpacked").iterdir()
    shed = Shed(tmp_path, top / "bin")
    try:
        assert shed.cli("run", "--", "echo", "hello").stdout == b"hello\n"
    finally:
        shed.close()
