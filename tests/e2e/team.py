"""A server that listens on loopback for users who have tokens, and those users."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import BIN, Argument, Descendants, Shed


class Team(Shed):
    """The operator, on the server's own socket. The server is not root, even if the test is, so
    its users share its account, and are said to trust each other."""

    def __init__(self, folder: Path, programs: Path = BIN) -> None:
        super().__init__(folder / "operator", programs)
        self._folder = folder
        self._users: list[Shed] = []
        self.env["TRAINSHED_USERS_TRUST_EACH_OTHER"] = "yes"
        self._prefix = self._enter()

    def _enter(self) -> list[str]:
        """What goes before each of the operator's commands."""
        if os.geteuid() != 0:
            return []
        prefix = ["unshare", "--map-user=1000", "--map-group=1000"]
        if subprocess.run([*prefix, "true"], check=False, capture_output=True).returncode != 0:
            pytest.skip(
                "root cannot make a user namespace here, to run a server without its rights"
            )
        return prefix

    def _command(self, args: tuple[Argument, ...]) -> list[str]:
        return [*self._prefix, *super()._command(args)]

    def listen(self, *flags: Argument) -> None:
        """Starts the server. Users who exist already are told its new port."""
        self.start("--listen", "127.0.0.1:0", *flags)
        self.address = self.json("server", "status")["address"]
        for user in self._users:
            user.env["TRAINSHED_SERVER"] = self.address

    def user(self, name: str, *flags: Argument) -> Shed:
        """Issues a token, and returns someone on another machine who has it."""
        _, _, address, code = shlex.split(self.cli("user", "add", name, *flags).stdout.decode())
        user = Shed(self._folder / f"{name}-{len(self._users)}")
        user.env |= {"TRAINSHED_SERVER": address, "TRAINSHED_TOKEN": code}
        self._users.append(user)
        return user

    def close(self) -> None:
        for user in self._users:
            user.close_clients()
        super().close()


class NamespacedTeam(Team):
    """A team whose server has a mount namespace of its own."""

    # It keeps the namespace alive until its input is closed.
    _holder: subprocess.Popen

    def outside(self, path: str) -> Path:
        """How the test itself reaches a path in the namespace."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._holder.communicate()


class RootTeam(NamespacedTeam):
    """The server is root, in a mount namespace with the accounts ann and ben, and a shared group.

    Its state folder is /mnt/state there, its programs are in /mnt/tree, and /mnt/home/ben is ben's
    home. ann has none.
    """

    UIDS = (("ann", 61001), ("ben", 61002))
    SHARED_GID = 61100

    def _enter(self) -> list[str]:
        if os.geteuid() != 0:
            pytest.skip("only root can run jobs under other accounts")
        if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
            pytest.skip("root cannot make a mount namespace here, to add accounts in")
        people = "".join(f"{n}:x:{i}:{i}::/mnt/home/{n}:/bin/sh\n" for n, i in self.UIDS)
        (self._folder / "passwd").write_text(Path("/etc/passwd").read_text() + people)
        (self._folder / "group").write_text(f"root:x:0:\nlab:x:{self.SHARED_GID}:ben\n")
        self.home.mkdir(mode=0o700)
        mounts = """
            mount -t tmpfs -o size=16m,mode=755 tmpfs /mnt
            umask 022
            mkdir -p /mnt/state /mnt/tree /mnt/home/ben
            chown 61002:61002 /mnt/home/ben
            chmod 644 "$1/passwd" "$1/group"
            mount --bind "$1/passwd" /etc/passwd
            mount --bind "$1/group" /etc/group
            mount --bind "$2" /mnt/state
            mount --bind "$3" /mnt/tree
            echo ready
            exec cat
        """
        paths = [self._folder, self.home, self.program.parents[1]]
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", mounts, "sh", *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.env["TRAINSHED_HOME"] = "/mnt/state"
        del self.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
        self.program = Path("/mnt/tree/bin/trainshed")
        return ["nsenter", f"--target={self._holder.pid}", "--mount"]


@contextlib.contextmanager
def running(team: Team, descendants: Descendants) -> Iterator[Team]:
    """The body of a fixture."""
    try:
        yield team
        team.close()
    finally:
        print(f"--- server.log\n{team.server_log()}")
    descendants.end_by_themselves()
    assert not team.sanitizer_reports(), "\n".join(team.sanitizer_reports())
