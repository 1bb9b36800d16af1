"""Tells the server which Git commit, and which changes to it, a job is submitted from."""

import os
import subprocess
from pathlib import Path

from trainshed.rpc.protocol import Message
from trainshed.units import KIB


def add_checkout(folder: Path, spec: Message) -> None:
    """Does nothing outside a checkout, or without Git."""
    if not any(os.path.exists(each / ".git") for each in [folder, *folder.parents][:-1]):
        return

    def ask(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        try:
            answer = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
        except OSError:
            return b""
        return answer.stdout[: 256 * KIB]

    status = ask("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-z")
    spec.checkout.status = status
    if any(changed in status for changed in (b"\x001 ", b"\x002 ", b"\x00u ")):
        spec.checkout.diff = ask("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
