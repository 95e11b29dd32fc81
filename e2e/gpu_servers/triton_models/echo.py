"""Returns its input, and uses no GPU."""

from typing import Any

from harness.triton_tensors import number, response


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [response(number(request)) for request in requests]
