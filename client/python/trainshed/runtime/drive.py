"""The program of a function call that drives the built-in trainer, which alone takes the GPU."""

import os
import sys

from trainshed.fitting.trainer_process import TrainerProcess
from trainshed.runtime import call


def main() -> int:
    TrainerProcess.command, TrainerProcess.environment = sys.argv[1:], dict(os.environ)
    # Before the call is unpacked, which imports its framework.
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    return call.main()


if __name__ == "__main__":
    sys.exit(main())
