"""`make bench-server`: gleaner-server against its peers. docs/benchmarks.md gives the method."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.server import memory, offline, online
from bench.server.setup import Figures, Setup
from support import samples

PARTS: dict[str, Callable[[Setup], Figures]] = {
    "offline": offline.texts,
    "resnet": offline.images,
    "online": online.against_kserve,
    "overload": online.overload,
    "retune": online.retune,
    "memory": memory.growth,
}
TARGETS = {
    "vs_best_sweep": (">=", 1.0),
    "vs_fastembed": (">=", 2.0),
    "vs_python_server": (">=", 1.5),
    "overload_goodput": (">=", 0.9),
    "retune_ms": ("<=", 500),
    "memory_8_instances": ("<=", 1.5),
    "memory_10x_input": ("<=", 1.1),
}


def verdict(key: str, value: float) -> str:
    if key not in TARGETS:
        return ""
    relation, bound = TARGETS[key]
    return f"{relation} {bound}: {'met' if (value >= bound if relation == '>=' else value <= bound) else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="interleaved runs of each contender")
    parser.add_argument("--texts", type=Path, help="a file with one text on each line, in place of the built-in ones")
    options = parser.parse_args()

    texts = options.texts.read_text().splitlines() if options.texts else samples.paragraphs()
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), texts, options.rounds)
        figures = setup.describe()
        for name in options.only:
            print(f"== {name}", flush=True)
            figures |= PARTS[name](setup)

    print()
    for key, value in figures.items():
        print(f"{key:<42} {value:>10.3f}   {verdict(key, value)}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({key: round(value, 4) for key, value in figures.items()}, indent=2) + "\n")
    expected = [key for key in TARGETS if key in figures or set(options.only) == set(PARTS)]
    if failed := [key for key in expected if key not in figures or verdict(key, figures[key]).endswith("MISSED")]:
        sys.exit(f"error: these targets are not met: {', '.join(failed)}")


if __name__ == "__main__":
    main()
