"""MiniLM behind KServe's Python server: `kserve_peer.py PORT ARRANGEMENT`."""

import asyncio
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import kserve
import uvicorn
from kserve import InferOutput, InferRequest, InferResponse

from support import models, reference

CPUS = len(os.sched_getaffinity(0))
# Worker processes; threads in each that run the model, if not the event loop; threads for each run.
ARRANGEMENTS = {"processes": (CPUS, 0, 1), "threads": (1, CPUS, 1), "wide": (1, 0, CPUS)}


@cache
def loaded(arrangement: str) -> tuple[Any, Any, ThreadPoolExecutor | None]:
    """Once in each worker."""
    _, pool, threads = ARRANGEMENTS[arrangement]
    session = reference.session(models.MINILM / "onnx/model.onnx", threads)
    return session, reference.tokenizer(models.MINILM), ThreadPoolExecutor(pool) if pool else None


class Embedder(kserve.Model):
    def __init__(self, arrangement: str) -> None:
        super().__init__("m")
        self.arrangement, self.ready = arrangement, True

    async def predict(self, payload: InferRequest, headers: object = None, response_headers: object = None) -> Any:
        session, tokenizer, pool = loaded(self.arrangement)

        def embed() -> reference.Floats:
            return reference.embed(session, [tokenizer.encode(text) for text in payload.inputs[0].data])

        vectors = await asyncio.get_running_loop().run_in_executor(pool, embed) if pool else embed()
        output = InferOutput("embedding", list(vectors.shape), "FP32", data=vectors.ravel().tolist())
        return InferResponse(payload.id or "", self.name, [output])


class LoopbackConfig(uvicorn.Config):
    """KServe has no setting for its address, and would listen on every interface."""

    def __init__(self, app: Any, **settings: Any) -> None:
        super().__init__(app, **settings | {"host": "127.0.0.1"})


if __name__ == "__main__":
    port, chosen = int(sys.argv[1]), sys.argv[2]
    vars(uvicorn)["Config"] = LoopbackConfig
    server = kserve.ModelServer(port, workers=ARRANGEMENTS[chosen][0], enable_grpc=False, enable_latency_logging=False)
    logging.disable(logging.INFO)
    server.start([Embedder(chosen)])
