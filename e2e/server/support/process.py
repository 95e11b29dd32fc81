"""Runs gleaner-server, and looks at it from outside."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

RELEASE = Path(os.environ["CARGO_TARGET_DIR"]) / "release"
PROGRAM = RELEASE / "gleaner-server"
# What the image ships.
SHIPPED_RUNTIME = Path(os.environ["TOOLS"]) / "lib/libonnxruntime.so"
TIMEOUT_SECONDS = 120
# No test may ask a real metadata server for credentials, so each cloud's is at a closed port on loopback.
NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "GCE_METADATA_IP": "127.0.0.1:1",
    "IDENTITY_ENDPOINT": "http://127.0.0.1:1",
}
CREDENTIALS = ("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN")


def environment(**overrides: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(CREDENTIALS)}
    return inherited | {"ORT_DYLIB_PATH": str(SHIPPED_RUNTIME)} | NO_METADATA | overrides


def run(*arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [str(PROGRAM), *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=600)


def wait_until(condition: Callable[[], object], what: str) -> Any:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.01)
    return value


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def set_cpus(pid: int, cpus: Iterable[int]) -> None:
    """Moves every thread, as a write to the process's cpuset would."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        try:
            os.sched_setaffinity(int(thread.name), cpus)
        except ProcessLookupError:
            continue


class Server:
    """`gleaner-server serve` on a port of its own, for the length of a `with` block."""

    def __init__(self, *arguments: object, **variables: str) -> None:
        self.log = Path(tempfile.mkstemp(suffix=".log")[1])
        command = [str(PROGRAM), "serve", "--listen", "127.0.0.1:0", "--name", "m", *map(str, arguments)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment(**variables), stderr=log)
        self.address: str = wait_until(self._address, "the server is ready")
        self.url = f"http://{self.address}"

    def _address(self) -> str | None:
        if self.process.poll() is not None:
            raise RuntimeError(self.log.read_text())
        found = re.search(r"serving on (\S+) ", self.log.read_text())
        return found[1] if found else None

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path) as response:
            return str(response.read().decode())

    def tuning(self) -> dict[str, Any]:
        return dict(json.loads(self.get("/v1/capacity")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.log.unlink()
