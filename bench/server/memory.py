"""Peak resident memory of a batch run."""

from pathlib import Path

from bench.server.setup import MINILM, Figures, Setup
from support.process import SHIPPED_RUNTIME


def growth(setup: Setup) -> Figures:
    rows = [{"text": text} for text in setup.texts]
    once, tenfold = setup.write_lines("once.jsonl", rows), setup.write_lines("tenfold.jsonl", rows * 10)
    runs: dict[str, tuple[Path, list[str]]] = {
        "1_instance": (once, ["--instances", "1"]),
        "8_instances": (once, ["--instances", "8"]),
        "1x_input": (once, []),
        "10x_input": (tenfold, []),
    }
    runtime = str(SHIPPED_RUNTIME)
    mib = {
        name: setup.batch(source, *flags, *MINILM, runtime=runtime).peak_mib for name, (source, flags) in runs.items()
    }
    return {f"mib_{name}": peak for name, peak in mib.items()} | {
        "memory_8_instances": mib["8_instances"] / mib["1_instance"],
        "memory_10x_input": mib["10x_input"] / mib["1x_input"],
    }
