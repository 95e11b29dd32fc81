"""Hands each request to a thread and returns at once, as Triton's vLLM backend does. Its input is a count of steps."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as triton

from harness.simulated_gpu import work
from harness.triton_tensors import number, response


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self.engine = ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.engine.submit(generate, request.get_response_sender(), number(request))


def generate(sender: Any, steps: int) -> None:
    for step in range(steps):
        work(0.01, 0.04)
        sender.send(response(step))
    sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
