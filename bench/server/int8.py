"""`--precision int8`, against our own fp32 and OpenVINO's calibrated int8."""

import json
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from bench.server.offline import FINALISTS, MINILM_FILE, SAMPLE, Setting, embed_texts, settings
from bench.server.setup import MINILM, Figures, Setup
from support import models, reference
from support.process import SHIPPED_RUNTIME

CALIBRATION_TEXTS = 128


def against_peers(setup: Setup) -> Figures:
    # It takes seconds to import, which the other parts are spared.
    from bench.server.openvino_peer import Calibrated

    source = setup.write_lines("texts.jsonl", [{"text": text} for text in setup.texts])
    tokenizer, sample = reference.tokenizer(models.MINILM), setup.texts[:SAMPLE]
    peer = Calibrated(MINILM_FILE, tokenizer.encode_batch(setup.texts[-CALIBRATION_TEXTS:]))
    embeddings: dict[str, reference.Floats] = {}

    def ours(precision: str) -> float:
        run = setup.batch(source, *MINILM, "--precision", precision, runtime=str(SHIPPED_RUNTIME))
        lines = (line for part in sorted(setup.output.glob("part-*")) for line in part.read_text().splitlines())
        embeddings[precision] = np.array([json.loads(line)["embedding"] for line in lines], np.float32)
        return len(setup.texts) / run.seconds

    def theirs(texts: Sequence[str], setting: Setting, float_type: str) -> float:
        return embed_texts(peer.requests(setting.instances, setting.threads, float_type), texts, setting.batch)

    # The second of two runs counts, as the first compiles kernels.
    choices = product(settings([1, 4, 16]), peer.float_types)
    rates = {choice: [theirs(sample, *choice) for _ in range(2)][-1] for choice in choices}
    print("sweep:", ", ".join(f"{setting} in {kind}: {rate:.1f}" for (setting, kind), rate in rates.items()))
    finalists = {f"{it[0]} in {it[1]}": it for it in sorted(rates, key=rates.__getitem__, reverse=True)[:FINALISTS]}
    rivals = {name: partial(theirs, setup.texts, *choice) for name, choice in finalists.items()}
    for warm_up in rivals.values():
        warm_up()
    races = setup.races(partial(ours, "int8"), rivals | {"fp32": partial(ours, "fp32")})
    fp32 = races.pop("fp32")
    best = min(races.values(), key=lambda race: statistics.median(race.ratios))

    setting, float_type = finalists[best.peer]
    request = peer.requests(setting.instances, setting.threads, float_type)[0]
    peers_embeddings = np.concatenate([reference.embed(request, [tokenizer.encode(text)]) for text in sample])
    cosines = (embeddings["int8"] * embeddings["fp32"]).sum(axis=1)
    return {
        "int8_texts_per_second": best.our_rate,
        "openvino_texts_per_second": best.peer_rate,
        **fp32.ratio("int8_vs_fp32"),
        **best.ratio("int8_vs_openvino"),
        "int8_cosine": float(cosines.mean()),
        "int8_cosine_min": float(cosines.min()),
        "openvino_cosine": float((peers_embeddings * embeddings["fp32"][: len(sample)]).sum(axis=1).mean()),
    }
