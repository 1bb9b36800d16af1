"""A job for a container in a guest: it saves, and then waits to be disturbed."""

from container_host import PATIENCE, ContainerHost
from harness import Json, Shed

# Each attempt adds its number to the checkpoint, and a plus if it is asked to stop.
_SCRIPT = """
cd "$TRAINSHED_CHECKPOINT_DIR"
printf $TRAINSHED_ATTEMPT >>n
trap 'printf + >>n; exit 0' TERM
trap 'exec hog --hold 1000 $2' USR1
echo "saved $(cat n)"
while [ $TRAINSHED_ATTEMPT -lt $1 ]; do sleep 1000 & wait $!; done
"""


class Training:
    """Its attempt number `attempts` succeeds at once, and each one before it waits."""

    def __init__(
        self, guest: ContainerHost, shed: Shed, *flags: str, attempts: int = 2, hog_mib: int = 0
    ) -> None:
        self._guest = guest
        self._shed = shed
        (shed.workdir / "train.sh").write_text(_SCRIPT)
        self._command = f"sh train.sh {attempts} {hog_mib}"
        self.id = shed.submit(f"--stop-grace={PATIENCE:g}s", *flags, "--", *self._command.split())

    def wait_for_checkpoint(self, content: str) -> None:
        self._shed.wait_for_output(self.id, f"saved {content}\n", PATIENCE)

    def take_memory(self) -> None:
        self._guest.run(f"kill -USR1 {self._pid()}")

    def freeze_worker(self) -> str:
        """As if an allocation had outrun it. Returns its PID in the guest."""
        worker = self._guest.run(f"ps -o ppid= {self._pid()}")
        assert self._guest.run(f"readlink /proc/{worker}/exe").endswith("/trainshed-worker")
        self._guest.run(f"kill -STOP {worker}")
        return worker

    def wait(self) -> Json:
        return self._shed.wait(self.id, PATIENCE)

    def last_checkpoint(self) -> str:
        """What the latest attempt found there, with its own number."""
        return self._shed.logs(self.id).stdout.decode().split()[-1]

    def _pid(self) -> str:
        return self._guest.run(f"pgrep --oldest --exact --full '{self._command}'")
