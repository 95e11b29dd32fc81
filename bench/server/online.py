"""Online serving: the rate that stays on time, overload, and a change of cores."""

import bisect
import json
import random
import statistics
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from bench.server import peers
from bench.server.setup import CPUS, MINILM, PEERS_RUNTIME, Figures, Setup
from support.process import RELEASE, Server, set_cpus

TARGET_SECONDS = 0.2
# This many arrangements of each peer go on from the trial at saturation.
FINALISTS = {"kserve": 1, "triton": 2}
BISECTIONS = 5
WINDOW_SECONDS = 0.2


class Outcome(NamedTuple):
    body: int
    due: float
    finished: float
    status: int

    @property
    def is_on_time(self) -> bool:
        return self.status == 200 and self.finished - self.due <= TARGET_SECONDS


def write_bodies(setup: Setup, texts: Sequence[str]) -> Path:
    requests = [{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [text]}]} for text in texts]
    return setup.write_lines("bodies.jsonl", requests)


def start_load(url: str, bodies: Path, seconds: float, *mode: object) -> subprocess.Popen[bytes]:
    command = [RELEASE / "load", f"{url}/v2/models/m/infer", bodies, "--seconds", seconds, *mode]
    return subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE)


def outcomes(load: subprocess.Popen[bytes]) -> list[Outcome]:
    return [Outcome(*fields) for fields in json.loads(load.communicate()[0])]


def open_loop(setup: Setup, url: str, bodies: Path, rate: float, seconds: float) -> list[Outcome]:
    """Poisson arrivals. Every server and rate gets the same pattern, scaled."""
    chance = random.Random(1)
    times = accumulate(chance.expovariate(rate) for _ in range(int(2 * rate * seconds) + 10))
    return outcomes(start_load(url, bodies, seconds, "--schedule", setup.write_lines("schedule", list(times))))


def saturate(url: str, bodies: Path, seconds: float) -> list[Outcome]:
    return [
        outcome
        for outcome in outcomes(start_load(url, bodies, seconds, "--clients", 8 * len(CPUS)))
        if outcome.status == 200
    ]


def rate_of(answers: Sequence[Outcome]) -> float:
    return len(answers) / (max(it.finished for it in answers) - min(it.due for it in answers))


def gleaner(latency: str = f"{TARGET_SECONDS * 1000:.0f}ms") -> Server:
    return Server(*MINILM, "--latency", latency, ORT_DYLIB_PATH=PEERS_RUNTIME)


def warm_rate(setup: Setup, url: str, bodies: Path) -> float:
    saturate(url, bodies, setup.seconds / 5)
    return rate_of(saturate(url, bodies, setup.seconds / 2))


def against_servers(setup: Setup) -> Figures:
    bodies = write_bodies(setup, setup.texts)
    with ExitStack() as stack:
        urls = {"gleaner": stack.enter_context(gleaner()).url}
        most = {"gleaner": warm_rate(setup, urls["gleaner"], bodies)}
        for family, arrangements in peers.arrangements(setup).items():
            started = {f"{family}_{name}": stack.enter_context(start()) for name, start in arrangements.items()}
            most |= {name: warm_rate(setup, url, bodies) for name, url in started.items()}
            finalists = sorted(started, key=most.__getitem__, reverse=True)[: FINALISTS[family]]
            urls |= {name: started[name] for name in finalists}
        bounds = {name: [0.5 * most[name], 1.1 * most[name]] for name in urls}
        passed = dict.fromkeys(urls, 0.0)
        for _ in range(BISECTIONS):
            for name, url in urls.items():
                rate = statistics.mean(bounds[name])
                on_time = statistics.mean(it.is_on_time for it in open_loop(setup, url, bodies, rate, setup.seconds))
                print(f"{name:<20} {rate:7.1f}/s  {on_time:7.2%} on time", flush=True)
                bounds[name][on_time < 0.99] = rate
                passed[name] = rate if on_time >= 0.99 else passed[name]
    # A peer that never passed is credited with the lowest rate at which it failed.
    credited = {name: rate or bounds[name][1] for name, rate in passed.items() if name != "gleaner"}
    return {
        **{f"{name}_saturated_per_second": rate for name, rate in most.items()},
        **{f"{name}_on_time_per_second": rate for name, rate in passed.items()},
        "vs_python_server": passed["gleaner"] / max(rate for name, rate in credited.items() if "kserve" in name),
        "vs_best_server": passed["gleaner"] / max(credited.values()),
    }


def overload(setup: Setup) -> Figures:
    """Work is counted in tokens, since a count of requests would reward refusing the long ones."""
    bodies = write_bodies(setup, setup.texts)

    def token_rate(answers: Sequence[Outcome], among: Sequence[Outcome]) -> float:
        return sum(setup.tokens[answer.body] for answer in answers) * rate_of(among) / len(among)

    shares, late_shares = [], []
    with gleaner() as server, gleaner("1m") as patient:
        for url in (server.url, patient.url):
            saturate(url, bodies, setup.seconds / 5)
        for _ in range(setup.rounds):
            full = saturate(patient.url, bodies, setup.seconds)
            capacity = token_rate(full, full)
            sent = open_loop(setup, server.url, bodies, 2 * capacity / statistics.mean(setup.tokens), setup.seconds)
            on_time = [it for it in sent if it.is_on_time]
            admitted = sum(it.status != 503 for it in sent)
            shares.append(token_rate(on_time, sent) / capacity)
            late_shares.append(1 - len(on_time) / admitted)
            print(f"capacity {capacity:.0f} tokens/s: {len(sent)} sent, {admitted} admitted, {len(on_time)} on time")
    return {"overload_goodput": statistics.median(shares), "overload_late_share": statistics.median(late_shares)}


def retune(setup: Setup) -> Figures:
    """Texts of one length, so that a short window measures the server and not the mix."""
    bodies, phase = write_bodies(setup, [sorted(setup.texts, key=len)[len(setup.texts) // 2]]), 1.5
    half = CPUS[: len(CPUS) // 2]
    with gleaner("1m") as server:
        changes = []
        load = start_load(server.url, bodies, phase * (2 * setup.rounds + 2), "--clients", 8 * len(CPUS))
        for cpus in [half, *[CPUS, half] * setup.rounds]:
            changes.append(time.time())
            set_cpus(server.process.pid, cpus)
            time.sleep(phase)
        finished = sorted(outcome.finished for outcome in outcomes(load) if outcome.status == 200)

    def rate(start: float, end: float) -> float:
        return (bisect.bisect(finished, end) - bisect.bisect(finished, start)) / (end - start)

    def milliseconds(change: float) -> float:
        """To the end of the first window, wholly after the change, that reaches 90% of the settled rate."""
        settled = rate(change + phase / 2, change + phase)
        ends = (WINDOW_SECONDS + step / 100 for step in range(int(100 * phase)))
        return 1000 * next(
            (end for end in ends if rate(change + end - WINDOW_SECONDS, change + end) >= 0.9 * settled), phase
        )

    settled = [rate(change + phase / 2, change + phase) for change in changes[1:]]
    return {
        "retune_ms": max(milliseconds(change) for change in changes[1:]),
        "retune_all_cpus_vs_half": statistics.median(settled[::2]) / statistics.median(settled[1::2]),
    }
