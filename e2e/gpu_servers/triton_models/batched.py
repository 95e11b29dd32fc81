"""Runs a batch on the GPU. A request's input is how many more milliseconds that takes, at any clock."""

from typing import Any

from harness.simulated_gpu import work
from harness.triton_tensors import number, response


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        milliseconds = [number(request) for request in requests]
        work(0.03 + 0.01 * len(requests), sum(milliseconds) / 1000)
        return [response(it) for it in milliseconds]
