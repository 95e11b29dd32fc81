"""Returns the sum of a sequence's inputs so far, which only the replica that saw them all can know."""

from collections import Counter
from typing import Any

from harness.triton_tensors import number, response


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self.totals: Counter[int] = Counter()

    def execute(self, requests: list[Any]) -> list[Any]:
        for request in requests:
            self.totals[request.correlation_id()] += number(request)
        return [response(self.totals[request.correlation_id()]) for request in requests]
