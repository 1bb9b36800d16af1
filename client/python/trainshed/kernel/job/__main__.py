"""The job's command. Its arguments are the lease in seconds, whether its folder is an upload, and
the notebook's key, which is there for a later proxy to find it by."""

import importlib.util
import os
import sys
from pathlib import Path


def main() -> None:
    # A file of the user's must not hide one of Python's modules.
    sys.path = [entry for entry in sys.path if entry != os.getcwd()]
    if importlib.util.find_spec("ipykernel") is None:
        # In the words that the diagnosis knows, and with no traceback through our own files.
        sys.exit(f"ModuleNotFoundError: No module named 'ipykernel' in {sys.executable}")
    # Only now, since ZeroMQ comes with ipykernel.
    from trainshed.kernel.job.agent import Agent

    channel, checkpoints = (
        Path(os.environ[f"TRAINSHED_{name}"]) for name in ("CHANNEL", "CHECKPOINT_DIR")
    )
    Agent(channel, checkpoints, lease=float(sys.argv[1]), is_upload=sys.argv[2] == "upload").run()


if __name__ == "__main__":
    main()
