"""Runs vLLM in the lab's network, on the node's simulated GPU that is named, until standard input closes."""

import sys
import tempfile
from pathlib import Path

from .process import HERE, Program, wait_until
from .servers import vllm

HOST, PORT = "10.77.0.1", 8000


def main(gpu: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        socket = folder / "gpu.sock"
        # The lab's SSH session keeps the forwarding until the lab stops.
        forward = [HERE.parent / "lab/lab", "ssh", "-O", "forward", "-L", f"{socket}:/run/nvidia/driver/gpu.sock"]
        with Program(folder / "ssh.log", forward):
            wait_until(socket.exists, "the GPU is forwarded")
        command, variables = vllm(folder, HOST, PORT)
        variables |= {"GPU_DOUBLE_SOCKET": str(socket), "NVIDIA_VISIBLE_DEVICES": gpu}
        with Program(folder / "vllm.log", command, variables):
            sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
