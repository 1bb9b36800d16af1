"""Temporary files and folders that a killed writer does not leave behind for good.

A file is written without a name where the file system allows. But only a name can replace another,
so each path has one temporary name, the same as in the C++ programs, and the next writer of the
path clears what a killed one left there. Whatever is in use is locked.
"""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")
_USER = os.geteuid() if hasattr(os, "geteuid") else 0
_NO_SURPRISES = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_NEVER_SWEPT = "trainshed-unlocked-"


def _short_digest(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _temporary_name(path: Path) -> Path:
    # The worker takes no ".tmp" file for progress.
    return path.with_name(f".trainshed-{_USER}-{_short_digest(path.name)}.tmp")


def _lock(descriptor: int, *, wait: bool = True) -> bool:
    """False too where there are no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return True
    return False


def _is_name_of(descriptor: int, path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    return False


def _vacate(temporary: Path) -> None:
    """Waits for a live writer to finish with the name, and removes a dead one's file."""
    with contextlib.ExitStack() as held:
        try:
            # NFS locks only what is open for writing.
            descriptor = os.open(temporary, os.O_RDWR | _NO_SURPRISES)
        except FileNotFoundError:
            return
        except OSError:
            pass  # A link, which has no lock.
        else:
            held.callback(os.close, descriptor)
            if not _lock(descriptor):
                held.close()  # Windows removes no open file.
            elif not _is_name_of(descriptor, temporary):
                return
        temporary.unlink(missing_ok=True)


def _occupy(temporary: Path, create: Callable[[], T]) -> T:
    while True:
        try:
            return create()
        except FileExistsError:
            _vacate(temporary)


def _create_nameless(folder: Path, mode: int) -> int | None:
    """None where the file system has no such files, or they could not be named later."""
    try:
        descriptor = os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    except (AttributeError, OSError):
        return None
    if not os.path.exists(f"/proc/self/fd/{descriptor}"):
        os.close(descriptor)
        return None
    _lock(descriptor)
    return descriptor


def _create_named(temporary: Path, mode: int) -> int:
    while True:
        descriptor = _occupy(temporary, lambda: os.open(temporary, _NEW_FILE, mode))
        # Until it is locked, another writer could take it for a dead one's.
        if not _lock(descriptor) or _is_name_of(descriptor, temporary):
            return descriptor
        os.close(descriptor)


@contextlib.contextmanager
def replacing_file(path: Path, mode: int, *, sync: bool = False) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` at the end. After an error the old one stands."""
    temporary = _temporary_name(path)
    nameless = _create_nameless(path.parent, mode)
    has_name = nameless is None
    with open(_create_named(temporary, mode) if nameless is None else nameless, "wb") as file:
        try:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if not has_name:
                # With no folder's descriptor, Python would link to the link itself.
                source, unused = f"/proc/self/fd/{nameless}", file.fileno()
                _occupy(temporary, functools.partial(os.link, source, temporary, src_dir_fd=unused))
                has_name = True
            if os.name == "nt":
                file.close()
            temporary.replace(path)
        except BaseException:
            if has_name:
                with contextlib.suppress(OSError):
                    temporary.unlink()
            raise


def replace_with_link(path: Path, target: str) -> None:
    temporary = _temporary_name(path)
    _occupy(temporary, lambda: temporary.symlink_to(target))
    try:
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def _held_folder(folder: Path) -> Iterator[int | None]:
    """None if it is gone, or folders cannot be opened here."""
    descriptor = None
    with contextlib.suppress(AttributeError, OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | _NO_SURPRISES)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder in TMPDIR. If this process is killed, the next that makes one removes it."""
    # A folder's lock may not be seen from another machine that shares TMPDIR.
    prefix = f"trainshed-scratch-{_USER}-{_short_digest(platform.node())[:8]}-"
    for other in Path(tempfile.gettempdir()).glob(prefix + "*"):
        with _held_folder(other) as held:
            if held is not None and os.fstat(held).st_uid == _USER and _lock(held, wait=False):
                shutil.rmtree(other, ignore_errors=True)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix))
        with _held_folder(folder) as held:
            is_locked = held is not None and _lock(held)
            # Until it was locked, another process could take it for a dead one's.
            if not folder.exists():
                continue
            if is_locked or prefix == _NEVER_SWEPT:
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return
        # With no lock that could happen at any time.
        shutil.rmtree(folder, ignore_errors=True)
        prefix = _NEVER_SWEPT
