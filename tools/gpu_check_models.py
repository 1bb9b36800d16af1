"""Renews the descriptions of benchmarks/models.py that the GPU check trains without Keras.

usage: ./dev exec frameworks python -m tools.gpu_check_models [FOLDER]
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.models import WORKLOADS

FOLDER = Path(__file__).resolve().parents[1] / "tools/gpu_check/models"


def _without_addresses(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != "shared_object_id"}


def main() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER
    for name, workload in WORKLOADS.items():
        # Layers are numbered from the start of a session.
        keras.backend.clear_session()
        text = json.dumps(keras.saving.serialize_keras_object(workload.build()))
        config = json.loads(text, object_hook=_without_addresses)
        (folder / f"{name}.json").write_text(json.dumps(config, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
