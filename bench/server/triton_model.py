"""MiniLM on ONNX Runtime, in Triton's Python backend. This runs inside Triton."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from support import reference

# A batch is split wherever a text would be padded by more than this share of its longest.
PADDING = 0.2


def by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if group and lengths[index] < (1 - PADDING) * lengths[group[0]]:
            yield group
            group = []
        group.append(index)
    yield group


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        folder = Path(parameters["folder"]["string_value"])
        self.session = reference.session(folder / "onnx/model.onnx", int(parameters["threads"]["string_value"]))
        self.tokenizer = reference.tokenizer(folder)

    def execute(self, requests: list[Any]) -> list[Any]:
        texts = [triton.get_input_tensor_by_name(request, "text").as_numpy().item().decode() for request in requests]
        encodings = [self.tokenizer.encode(text) for text in texts]
        vectors: dict[int, reference.Floats] = {}
        for group in by_length([len(encoding) for encoding in encodings]):
            vectors.update(zip(group, reference.embed(self.session, [encodings[it] for it in group]), strict=True))
        return [triton.InferenceResponse([triton.Tensor("embedding", vectors[it][None])]) for it in sorted(vectors)]
