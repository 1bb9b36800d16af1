"""A server and its users' laptops, in two network namespaces with only a cable between them."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Shed, wait_until
from team import Team

# Reserved for examples, so they could lead nowhere even outside the namespaces.
SERVER, LAPTOP = "192.0.2.1", "192.0.2.2"


class Person(Shed):
    """A user with no server of their own, who has the `trainshed` program or only the package."""

    def __init__(self, folder, tool="cli", prefix=()):
        super().__init__(folder)
        self.env["PYTHONPATH"] = str(ROOT / "client/python")
        self.config = Path(self.env["XDG_CONFIG_HOME"], "trainshed/client.conf")
        self.tool = tool
        self.prefix = list(prefix)

    def _command(self, args):
        program, *words = super()._command(args)
        tools = {
            "cli": [program],
            "python": [sys.executable, "-m", "trainshed"],
            "script": [sys.executable, "-c"],
        }
        return [*self.prefix, *tools[self.tool], *words]

    @classmethod
    def sharing(cls, shed, tool):
        """The same user, with the same files and variables."""
        shed.env["PYTHONPATH"] = str(ROOT / "client/python")
        twin = object.__new__(cls)
        vars(twin).update({"prefix": []} | vars(shed), tool=tool)
        return twin

    def using(self, tool):
        return self.sharing(self, tool)

    def refused(self, *args, **options):
        """What a command says as it fails by Trainshed's own doing."""
        result = self.cli(*args, check=False, **options)
        assert (result.returncode, result.stdout) == (125, b""), result
        assert all(line.startswith(b"trainshed: ") for line in result.stderr.splitlines()), result
        return result.stderr.decode()


def access(team, name, *flags):
    """The address and the code of a new token."""
    program, command, *words = team.cli("user", "add", name, *flags).stdout.decode().split()
    assert (program, command, len(words)) == ("trainshed", "login", 2)
    return words


class TwoHosts(Team):
    """The operator, on the server's side of the cable."""

    def _enter(self):
        self._holders = []
        try:
            self._server = self._hold(["unshare", "--user", "--map-root-user", "--net"])
            self._laptop = self._hold([*self._server, "unshare", "--net"])
            self._veth(self._server, "add", self._holders[-1].pid)
        except subprocess.CalledProcessError as error:
            self._release()
            pytest.skip(f"this machine gives no network namespaces with a veth pair: {error}")
        self._veth(self._server, "up", SERVER)
        self._veth(self._laptop, "up", LAPTOP)
        return [*self._server, "unshare", "--map-user=1000", "--map-group=1000"]

    def _hold(self, unshare):
        """Makes namespaces, and returns what goes before a command that is to run in them."""
        command = [*unshare, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        if not holder.stdout.readline():
            raise subprocess.CalledProcessError(holder.wait(), unshare)
        return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    @staticmethod
    def _veth(inside, *words):
        script = Path(__file__).with_name("veth.py")
        subprocess.run([*inside, sys.executable, "-I", "-S", script, *map(str, words)], check=True)

    def _release(self):
        while self._holders:
            self._holders.pop().communicate()

    def listen(self, *flags):
        self.start("--listen", f"{SERVER}:0", *flags)

    def person(self, name):
        """Someone on the laptop's side, who has not logged in yet."""
        self._users.append(Person(self._folder / name, prefix=self._laptop))
        return self._users[-1]

    def cut(self):
        """Neither side is told: packets just stop arriving."""
        self._veth(self._server, "down")

    def mend(self):
        """Returns once packets arrive. Until then a new connection may be told "no route"."""
        self._veth(self._server, "up")
        knock = f"import socket; exit(socket.socket().connect_ex(('{SERVER}', 1)))"
        command = [*self._laptop, sys.executable, "-I", "-c", knock]
        wait_until(lambda: subprocess.run(command, check=False).returncode == errno.ECONNREFUSED)

    def close(self):
        try:
            super().close()
        finally:
            self._release()
