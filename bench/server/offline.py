"""Offline throughput, against Python's ONNX Runtime and fastembed."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fastembed import TextEmbedding

from bench.server.setup import CPUS, MINILM, Figures, Setup
from support import models, reference, samples
from support.process import SHIPPED_RUNTIME

MINILM_FILE = models.MINILM / "onnx/model.onnx"
FINALISTS = 2
# A sweep tries each setting on this many texts.
SAMPLE = 384


class Setting(NamedTuple):
    instances: int
    threads: int
    batch: int

    def __str__(self) -> str:
        return f"{self.instances} x {self.threads} x {self.batch}"


def sessions(model: Path, setting: Setting) -> list[Any]:
    return [reference.session(model, setting.threads) for _ in range(setting.instances)]


def run_python(
    instances: Sequence[Any], size: int, prepare: Callable[[], Sequence[Any]], work: Callable[..., object]
) -> float:
    """Items a second, in batches of this size. The results are not written anywhere."""
    start = time.perf_counter()
    items = prepare()
    batches = iter([items[at : at + size] for at in range(0, len(items), size)])
    with ThreadPoolExecutor(len(instances)) as pool:
        list(pool.map(lambda session: [work(session, batch) for batch in batches], instances))
    return len(items) / (time.perf_counter() - start)


def embed_texts(instances: Sequence[Any], texts: Sequence[str], size: int) -> float:
    tokenizer = reference.tokenizer(models.MINILM)
    return run_python(
        instances, size, lambda: sorted(tokenizer.encode_batch_fast(texts), key=len, reverse=True), reference.embed
    )


def python_texts(texts: Sequence[str], setting: Setting) -> float:
    return embed_texts(sessions(MINILM_FILE, setting), texts, setting.batch)


def settings(batches: Sequence[int]) -> list[Setting]:
    """Every way to divide the CPUs, at every batch size."""
    counts = sorted({1 << power for power in range(len(CPUS).bit_length())} | {len(CPUS)})
    return [Setting(len(CPUS) // threads, threads, batch) for threads, batch in product(counts, batches)]


def sweep(measure: Callable[[Setting], float], batches: Sequence[int]) -> list[Setting]:
    """The best settings."""
    rates = {setting: measure(setting) for setting in settings(batches)}
    print("sweep:", ", ".join(f"{setting}: {rate:.1f}" for setting, rate in rates.items()), flush=True)
    return sorted(rates, key=rates.__getitem__, reverse=True)[:FINALISTS]


def fastembed_rate(setup: Setup, texts: Sequence[str]) -> float:
    folder = setup.folder / "fastembed"
    shutil.copytree(models.MINILM, folder, ignore=shutil.ignore_patterns("onnx"))
    (folder / "model.onnx").symlink_to(MINILM_FILE)
    # This file's fixed padding of 128 would not fit the longer texts.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"padding": None}))
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", str(folder), specific_model_path=str(folder))
    start = time.perf_counter()
    return len(list(model.embed(texts))) / (time.perf_counter() - start)


def on_one_cpu(measure: Callable[[], float]) -> float:
    os.sched_setaffinity(0, CPUS[:1])
    try:
        return measure()
    finally:
        os.sched_setaffinity(0, CPUS)


def texts(setup: Setup) -> Figures:
    everything, sample = setup.texts, setup.texts[:SAMPLE]
    source = setup.write_lines("texts.jsonl", [{"text": text} for text in everything])
    finalists = sweep(partial(python_texts, sample), [1, 2, 4, 8, 16, 32])
    race = setup.race(
        lambda: len(everything) / setup.batch(source, *MINILM).seconds,
        {setting: partial(python_texts, everything, setting) for setting in finalists},
    )
    shipped = len(everything) / setup.batch(source, *MINILM, runtime=str(SHIPPED_RUNTIME)).seconds

    # These are too slow for the whole corpus, so they and we run the same sample of it.
    sample_source = setup.write_lines("sample.jsonl", [{"text": text} for text in sample])
    ours_on_sample = len(sample) / setup.batch(sample_source, *MINILM).seconds
    slow = {
        "fastembed": fastembed_rate(setup, sample),
        "one_core_batch_1": on_one_cpu(partial(python_texts, sample, Setting(1, 1, 1))),
    }
    return {
        "texts_per_second": race.our_rate,
        "texts_per_second_shipped_runtime": shipped,
        "best_sweep_texts_per_second": race.peer_rate,
        "best_sweep_instances": race.peer.instances,
        "best_sweep_threads": race.peer.threads,
        "best_sweep_batch": race.peer.batch,
        **race.ratio("vs_best_sweep"),
        **{f"{name}_texts_per_second": rate for name, rate in slow.items()},
        **{f"vs_{name}": ours_on_sample / rate for name, rate in slow.items()},
    }


def images(setup: Setup) -> Figures:
    model, pictures = models.export_resnet(setup.folder / "resnet"), samples.jpegs(min(192, len(setup.texts)))
    (setup.folder / "images").mkdir()
    for index, picture in enumerate(pictures):
        (setup.folder / f"images/{index:04}.jpg").write_bytes(picture)

    def python(count: int, setting: Setting) -> float:
        return run_python(
            sessions(model / "model.onnx", setting), setting.batch, lambda: pictures[:count], reference.classify_images
        )

    def ours() -> float:
        run = setup.batch(setup.folder / "images", "--model", model, "--task", "image-classification")
        return len(pictures) / run.seconds

    finalists = sweep(partial(python, 32), [1, 2, 4, 8])
    race = setup.race(ours, {setting: partial(python, len(pictures), setting) for setting in finalists})
    return {
        "resnet_images_per_second": race.our_rate,
        "resnet_best_sweep_images_per_second": race.peer_rate,
        **race.ratio("resnet_vs_best_sweep"),
    }
