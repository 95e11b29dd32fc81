"""Open-loop load, whose arrivals do not wait for answers."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def offer(
    request: Callable[[], T], rate: float, seconds: float, observe: Callable[[], object] = lambda: None
) -> list[T]:
    """Sends requests at seeded random times, calls `observe` at each, and returns their results."""
    chance = random.Random(1)
    times = sorted(chance.uniform(0, seconds) for _ in range(round(rate * seconds)))
    began = time.monotonic()
    with ThreadPoolExecutor(128) as pool:
        answers = []
        for due in times:
            time.sleep(max(0.0, began + due - time.monotonic()))
            answers.append(pool.submit(request))
            observe()
        return [answer.result() for answer in answers]
