"""A server that runs as it does in the image, with no image to build."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BIN, Descendants
from team import NamespacedTeam

# Those that Docker gives a container by default.
_CAPABILITIES = (
    "-all,+audit_write,+chown,+dac_override,+fowner,+fsetid,+kill,+mknod,+net_bind_service,"
    "+net_raw,+setfcap,+setgid,+setpcap,+setuid,+sys_chroot"
)
_PASSWD = """\
root:x:0:0::/root:/bin/sh
backup:x:34:34::/var/backups:/bin/sh
trainshed:x:1000:1000::/mnt/volume/home:/bin/sh
nfs:x:50002:50002::/nonexistent:/bin/sh
"""
# The server changes the temporary folders and /work, so it gets none of this machine's.
_MOUNTS = """
    mount -t tmpfs -o size=16m,mode=755 tmpfs /mnt
    umask 022
    mkdir /mnt/volume /mnt/tree /mnt/test
    printf %s "$3" >/mnt/passwd
    printf 'root:x:0:\\nbackup:x:34:\\ntrainshed:x:1000:\\n' >/mnt/group
    mount --bind /mnt/passwd /etc/passwd
    mount --bind /mnt/group /etc/group
    mount --bind "$1/volume" /mnt/volume
    mount --bind "$1" /mnt/test
    mount --bind "$2" /mnt/tree
    for folder in /tmp /var/tmp /dev/shm /work; do
      if [ -d $folder ]; then mount -t tmpfs -o size=16m tmpfs $folder; fi
    done
    mkdir -p "$1"
    mount --bind /mnt/test "$1"
    echo ready
    exec cat
"""


class ContainerTeam(NamespacedTeam):
    """It is root with Docker's capabilities, in a mount namespace whose volume is /mnt/volume."""

    ADDED_GID = 61100
    AS_ROOT = ("setpriv", f"--bounding-set={_CAPABILITIES}", f"--groups=0,{ADDED_GID}")
    # The capability only lets the programs load their libraries from root's cache.
    AS_OPERATOR = (
        *("setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"),
        *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    )

    def _enter(self) -> list[str]:
        if os.geteuid() != 0:
            pytest.skip("only root can run jobs under other accounts")
        if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
            pytest.skip("root cannot make a mount namespace here, to add accounts in")
        self.volume = self._folder / "volume"
        self.home = self.volume / "state"
        for folder in (self.volume, self.volume / "home"):
            folder.mkdir()
            folder.chmod(0o755)
            os.chown(folder, 1000, 1000)
        del self.env["TRAINSHED_USERS_TRUST_EACH_OTHER"]
        self.env |= {
            "HOME": "/mnt/volume/home",
            "TRAINSHED_HOME": "/mnt/volume/state",
            "TRAINSHED_MAKE_ACCOUNTS": "50001",
        }
        programs, self.program = self.program.parent, Path("/mnt/tree/bin/trainshed")
        return self._create(programs, self.AS_ROOT)

    def _create(self, programs: Path, user: tuple[str, ...]) -> list[str]:
        words = [self._folder, programs.parent, _PASSWD]
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", _MOUNTS, "sh", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.inside = ["nsenter", f"--target={self._holder.pid}", "--mount"]
        return [*self.inside, *user]

    def replace(
        self, descendants: Descendants, programs: Path = BIN, user: tuple[str, ...] = AS_ROOT
    ) -> None:
        """Ends every process, and leaves only the volume to the next container."""
        self._holder.communicate()
        # Stopped first, so that none reports the end of another.
        for pid in descendants.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        descendants.kill()
        self._prefix = self._create(programs, user)


def within_reach(team: ContainerTeam, user, *others: str) -> list[str]:
    """Which of the volume's files, and of `others`, a job of the user can read or write."""
    paths = [f"/mnt/volume/{path.relative_to(team.volume)}" for path in team.volume.rglob("*")]
    script = 'for path; do if test -r "$path" || test -w "$path"; then echo "$path"; fi; done'
    command = ["sh", "-c", script, "sh", *sorted(paths), *others]
    return user.cli("run", "--", *command).stdout.decode().split()
