"""What the tests of a job's work share."""

import subprocess
import sys
import textwrap

from harness import ROOT, TIMEOUT

PACKAGES = ROOT / "client/python"
PYTHON_CLI = [sys.executable, "-m", "trainshed"]
# Lines for a shell script.
CRASH = "ulimit -c 0; kill -SEGV $$"
FIRST = '[ "$TRAINSHED_ATTEMPT" = 1 ]'


def shell(script, *words):
    return ["--", "sh", "-c", textwrap.dedent(script), "sh", *words]


def python_cli(shed, *words, check=True):
    """As `shed.cli`, with `python -m trainshed`."""
    command = [*PYTHON_CLI, *map(str, words)]
    environment = shed.env | {"PYTHONPATH": str(PACKAGES)}
    result = subprocess.run(
        command,
        cwd=shed.workdir,
        env=environment,
        capture_output=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert result.returncode == 0 or not check, result.stderr.decode()
    return result


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def tree_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text().strip() for path in files}


def fetched(shed, job_id, *flags):
    """What `fetch` puts into a new folder."""
    folder = shed.workdir.parent / f"fetched-{len(list(shed.workdir.parent.glob('fetched-*')))}"
    shed.cli("fetch", *flags, job_id, folder)
    return tree_of(folder)


def output(shed, job_id, *flags):
    return shed.logs(job_id, *flags).stdout.decode()


def refusal(shed, *command):
    result = shed.cli(*command, check=False)
    assert result.returncode == 125, result
    return result.stderr.decode()


def run(shed, *flags_and_command):
    """The status of a job once it has ended."""
    return shed.wait(shed.submit(*flags_and_command))
