"""MiniLM in OpenVINO, with NNCF's calibrated int8."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Both packages would otherwise send usage reports, from the moment that they are imported.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

import nncf
import openvino
from tokenizers import Encoding

from support import reference


class Request:
    """An infer request, which `reference.embed` can use as a session."""

    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()

    def run(self, _: None, inputs: dict[str, Any]) -> Any:
        return self.request.infer(inputs, share_inputs=True, share_outputs=True)


class Calibrated:
    def __init__(self, path: Path, encodings: Sequence[Encoding]) -> None:
        self.core = openvino.Core()
        inputs = nncf.Dataset([reference.token_inputs([encoding]) for encoding in encodings])
        self.model = nncf.quantize(
            self.core.read_model(path), inputs, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(encodings)
        )
        has_bf16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        # What is not in int8 runs in one of these.
        self.float_types = ["f32", "bf16"] if has_bf16 else ["f32"]
        self.opened: dict[tuple[int, int, str], list[Request]] = {}

    def requests(self, streams: int, threads: int, float_type: str) -> list[Request]:
        """They are kept, since OpenVINO compiles kernels for each shape that it meets, and a long job has met all."""
        key = (streams, threads, float_type)
        if key not in self.opened:
            settings = {
                "NUM_STREAMS": streams,
                "INFERENCE_NUM_THREADS": streams * threads,
                "INFERENCE_PRECISION_HINT": float_type,
                "ENABLE_HYPER_THREADING": True,
            }
            compiled = self.core.compile_model(self.model, "CPU", settings)
            self.opened[key] = [Request(compiled) for _ in range(streams)]
        return self.opened[key]
