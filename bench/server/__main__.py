"""`make bench-server`: gleaner-server against its peers. docs/benchmarks.md gives the method."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.server import int8, memory, offline, online
from bench.server.setup import Figures, Setup
from support import samples

PARTS: dict[str, Callable[[Setup], Figures]] = {
    "offline": offline.texts,
    "resnet": offline.images,
    "int8": int8.against_peers,
    "online": online.against_servers,
    "overload": online.overload,
    "retune": online.retune,
    "memory": memory.growth,
}
TARGETS = {
    "int8_vs_fp32": (">=", 1.8),
    "int8_vs_openvino": (">=", 1.0),
    "int8_cosine": (">=", 0.995),
    "vs_best_sweep": (">=", 1.0),
    "resnet_vs_best_sweep": (">=", 1.0),
    "vs_best_server": (">=", 1.3),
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
    parser.add_argument("--seconds", type=float, default=5, help="the length of a trial under load")
    parser.add_argument("--limit", type=int, help="use only this many of the texts")
    parser.add_argument("--texts", type=Path, help="a file with one text on each line, in place of the built-in ones")
    options = parser.parse_args()

    texts = options.texts.read_text().splitlines() if options.texts else samples.paragraphs()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), texts[: options.limit], options.rounds, options.seconds)
        figures = setup.describe()
        for name in options.only:
            print(f"== {name}", flush=True)
            figures |= PARTS[name](setup)
            # A later part's failure then loses nothing.
            options.output.write_text(json.dumps({key: round(it, 4) for key, it in figures.items()}, indent=2) + "\n")

    print()
    for key, value in figures.items():
        print(f"{key:<42} {value:>10.4f}   {verdict(key, value)}")
    expected = [key for key in TARGETS if key in figures or set(options.only) == set(PARTS)]
    if failed := [key for key in expected if key not in figures or verdict(key, figures[key]).endswith("MISSED")]:
        sys.exit(f"error: these targets are not met: {', '.join(failed)}")


if __name__ == "__main__":
    main()
