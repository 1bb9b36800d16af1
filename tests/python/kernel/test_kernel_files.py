"""A kernel that runs in an upload keeps its folder in step with the notebook's."""

import pytest

from kernel_driver import SEGFAULT, TIMEOUT

READ = "from pathlib import Path\ndef read(name): return Path(name).read_text()"


@pytest.fixture
def folder(shed):
    for name in ("lib.py", "notes.txt", "doomed.txt"):
        (shed.workdir / name).write_text("# first")
    (shed.workdir / ".gitignore").write_text("*.pt\n.env\n")
    (shed.workdir / ".env").write_text("secret")
    return shed.workdir


@pytest.fixture
def notebook(folder, open_notebook):
    opened = open_notebook("--upload")
    opened.ok(READ)
    return opened


def test_edits_go_before_a_cell_and_what_it_writes_is_back_at_its_end(notebook, folder):
    (folder / "lib.py").write_text("answer = 42")
    (folder / "new").mkdir()
    (folder / "new/empty é").touch()
    cell = notebook.run("""
        import lib, os
        os.mkdir("out"); Path("out/model.pt").write_text("w" * 3_000_000)
        Path("notes.txt").write_text("k")
        os.mkdir(".git"); Path(".git/config").touch(); os.symlink("/etc/passwd", "link")
        lib.answer, read("new/empty é"), Path(".env").exists()
    """)
    assert (cell.value, cell.stderr) == ("(42, '', False)", "")
    assert (folder / "out/model.pt").stat().st_size == 3_000_000
    assert (folder / "notes.txt").read_text() == "k"
    assert not {"__pycache__", ".git", "link"} & {path.name for path in folder.iterdir()}
    (folder / "out/model.pt").write_text("edited")
    assert notebook.run("read('out/model.pt')").value == "'edited'"


def test_deletions_never_travel_nor_are_they_undone(notebook, folder):
    (folder / "notes.txt").unlink()
    notebook.ok("Path('doomed.txt').unlink()")
    notebook.run(SEGFAULT)
    assert (
        notebook.run("read('notes.txt'), Path('doomed.txt').exists()").value == "('# first', False)"
    )
    assert (folder / "doomed.txt").exists()
    assert not (folder / "notes.txt").exists()


def test_a_file_that_both_sides_changed_is_kept_twice(notebook, folder, gate):
    cell = notebook.start(f"""
        for name in ("notes.txt", ".env", "lib.py"): Path(name).write_text("the kernel's")
        open({str(gate)!r}).read()
    """)
    gate.wait_for_job()
    (folder / "notes.txt").write_text("mine")
    (folder / "lib.py").write_text("the kernel's")
    gate.open()
    assert "notes.txt was changed both here and by the kernel" in notebook.finish(cell).stderr
    assert {path.name: path.read_text() for path in folder.glob("*kernel*")} == {
        "notes.kernel.txt": "the kernel's",
        ".env.kernel": "the kernel's",
    }
    assert [(folder / name).read_text() for name in ("notes.txt", ".env")] == ["mine", "secret"]
    there = notebook.run("read('notes.txt'), read('notes.kernel.txt'), read('.env')")
    assert (there.value, there.stderr) == (repr(("mine", "the kernel's", "the kernel's")), "")


def test_a_large_file_comes_on_request_and_outlives_a_restart(notebook, folder):
    cell = notebook.ok(
        "Path('big.pt').write_bytes(b'w' * (70 << 20)); Path('small.pt').write_text('s')"
    )
    assert "Too large to bring unasked: big.pt." in cell.stderr
    assert not (folder / "big.pt").exists()
    (folder / "lib.py").write_text("# second")
    notebook.manager.restart_kernel()
    notebook.client.wait_for_ready(TIMEOUT)
    assert notebook.run("'Path' in dir()").value == "False"
    notebook.ok(READ)
    found = notebook.run("len(read('big.pt')) >> 20, read('small.pt'), read('lib.py')")
    assert found.value == "(70, 's', '# second')"
    assert "no file like nothing*" in notebook.ok("%trainshed fetch nothing*").stderr
    notebook.ok("%trainshed fetch *.pt")
    assert (folder / "big.pt").stat().st_size == 70 << 20
    assert not list(folder.glob("*kernel*"))
    assert len(notebook.shed.json("list")) == 1
