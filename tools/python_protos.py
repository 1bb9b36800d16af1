"""Compiles the public protocol into the descriptor set that the Python client loads.

./dev exec frameworks python -m tools.python_protos
"""

import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMITTED = ROOT / "client/python/trainshed/rpc/protocol.binpb"
# Each file comes after those that it imports.
FILES = ("spec", "job", "job_service", "blob_service", "channel_service", "file_service")


def compile_protocol() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / COMMITTED.name
        sources = [f"trainshed/v1/{name}.proto" for name in FILES]
        command = ["protoc", "--proto_path=.", f"--descriptor_set_out={output}", *sources]
        subprocess.run(command, cwd=ROOT / "proto", check=True)
        return output.read_bytes()


if __name__ == "__main__":
    COMMITTED.write_bytes(compile_protocol())
