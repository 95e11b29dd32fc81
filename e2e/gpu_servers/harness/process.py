"""Programs that a test starts, and their metrics pages."""

import contextlib
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self, TypeVar

BINARIES = Path(os.environ.get("GLEANER_BINARIES") or Path(os.environ["CARGO_TARGET_DIR"]) / "release")
HERE = Path(__file__).parents[1]
# This tells a hang from slowness. Three vLLMs take minutes to start on two cores.
TIMEOUT_SECONDS = 900
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.1)
    return value


def get(port: int, path: str) -> str:
    with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return str(response.read().decode())


class Page:
    """A metrics page, as it was when this was made."""

    def __init__(self, port: int) -> None:
        self.series = re.findall(r"^([\w:]+)(\{.*\})? (\S+)$", get(port, "/metrics"), re.MULTILINE)

    def values(self, metric: str, **labels: object) -> list[float]:
        wanted = [f'{name}="{value}"' for name, value in labels.items()]
        return [float(value) for name, own, value in self.series if name == metric and all(it in own for it in wanted)]

    def sum(self, metric: str, **labels: object) -> float:
        values = self.values(metric, **labels)
        if not values:
            raise LookupError(f"the page has no {metric} with {labels}")
        return sum(values)


class Program:
    """A program and its children, for the length of a `with` block."""

    def __init__(self, log: Path, command: Iterable[object], variables: Mapping[str, str] | None = None) -> None:
        self.log = log
        inherited = {name: os.environ[name] for name in ("HOME", "PATH", "PYTHONPYCACHEPREFIX") if name in os.environ}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=inherited | {"PYTHONPATH": str(HERE)} | dict(variables or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self, port: int, path: str) -> None:
        def answers() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"it exited:\n{self.log.read_text()[-6000:]}")
            with contextlib.suppress(OSError):
                get(port, path)
                return True
            return False

        wait_until(answers, f"{self.log.stem} is ready", TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
