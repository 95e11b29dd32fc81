"""What every part of the benchmark shares."""

import json
import os
import re
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Generic, TypeVar

import onnxruntime

from support import models, reference
from support.process import PROGRAM, environment

Figures = dict[str, float]
CPUS = sorted(os.sched_getaffinity(0))
# The peers' own library, so that only what is built around it is compared.
PEERS_RUNTIME = str(next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")))
MINILM = ["--model", str(models.MINILM), "--task", "embedding"]


@dataclass
class BatchRun:
    seconds: float
    peak_mib: float


Peer = TypeVar("Peer")


@dataclass
class Race(Generic[Peer]):
    our_rate: float
    peer: Peer
    peer_rate: float
    # One for each round, sorted.
    ratios: list[float]

    def ratio(self, key: str) -> Figures:
        return {key: statistics.median(self.ratios), f"{key}_min": self.ratios[0], f"{key}_max": self.ratios[-1]}


@dataclass
class Setup:
    folder: Path
    texts: list[str]
    rounds: int
    # The length of a trial under load.
    seconds: float

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @cached_property
    def tokens(self) -> list[int]:
        return [len(encoding) for encoding in reference.tokenizer(models.MINILM).encode_batch(self.texts)]

    def describe(self) -> Figures:
        cpuinfo = Path("/proc/cpuinfo").read_text()
        print("CPU:", *re.findall(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)[:1])
        lengths = self.tokens
        return {
            "cpus": len(CPUS),
            "cpu_has_vnni": int("_vnni" in cpuinfo),
            "texts": len(lengths),
            "tokens_mean": statistics.mean(lengths),
            "tokens_median": statistics.median(lengths),
            "tokens_max": max(lengths),
        }

    def write_lines(self, name: str, values: Sequence[object]) -> Path:
        path = self.folder / name
        path.write_text("".join(json.dumps(value) + "\n" for value in values))
        return path

    def race(self, ours: Callable[[], float], peers: Mapping[Peer, Callable[[], float]]) -> Race[Peer]:
        """The race against the best of these peers."""
        return min(self.races(ours, peers).values(), key=lambda race: statistics.median(race.ratios))

    def races(self, ours: Callable[[], float], peers: Mapping[Peer, Callable[[], float]]) -> dict[Peer, Race[Peer]]:
        """Our runs alternate with the peers'. Each peer's run is set against the two of ours around it,
        so that a drift in the machine favours nobody."""
        own = [ours()]
        theirs: dict[Peer, list[float]] = {name: [] for name in peers}
        for number in range(self.rounds):
            for name in list(peers)[:: -1 if number % 2 else 1]:
                theirs[name].append(peers[name]())
            own.append(ours())
        for label, rates in [("gleaner", own), *theirs.items()]:
            print(f"{label!s:<16}", *(f"{rate:8.1f}" for rate in rates), flush=True)
        around = [statistics.mean(pair) for pair in pairwise(own)]
        ratios = {name: sorted(a / b for a, b in zip(around, rates, strict=True)) for name, rates in theirs.items()}
        return {
            name: Race(statistics.median(own), name, statistics.median(theirs[name]), ratios[name]) for name in peers
        }

    def batch(self, source: Path, *arguments: object, runtime: str = PEERS_RUNTIME) -> BatchRun:
        """Timed from when the model is loaded until the results are on disk and the process has gone."""
        shutil.rmtree(self.output, ignore_errors=True)
        command = [str(part) for part in (PROGRAM, "batch", "--input", source, "--output", self.output, *arguments)]
        variables = environment(ORT_DYLIB_PATH=runtime, RUST_LOG="info")
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            assert process.stderr is not None
            peaks: list[float] = []
            watcher = threading.Thread(target=_watch_memory, args=(process.pid, peaks))
            watcher.start()
            log = b""
            while b"tuned" not in log and (line := process.stderr.readline()):
                log += line
            start = time.perf_counter()
            log += process.stderr.read()
            seconds = time.perf_counter() - start
            watcher.join()
        if process.returncode != 0 or b"tuned" not in log:
            raise RuntimeError(log.decode())
        return BatchRun(seconds, peaks[-1])


def _watch_memory(pid: int, peaks: list[float]) -> None:
    """The kernel's own high-water mark. `wait4` would count this interpreter's memory from before the exec."""
    while "VmHWM:" in (status := Path(f"/proc/{pid}/status").read_text()):
        peaks.append(int(status.split("VmHWM:")[1].split()[0]) / 1024)
        time.sleep(0.1)
