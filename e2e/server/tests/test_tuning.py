"""Cores that come and go, overload, and stopping."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import post
from test_protocols import infer, strings
from tritonclient.utils import InferenceServerException

from support import models
from support.process import Server, set_cpus, wait_until

MINILM = ["--model", models.MINILM, "--task", "embedding"]
LONG_TEXT = "word " * 500
CPUS = sorted(os.sched_getaffinity(0))[:2]


def test_it_follows_its_cpus_with_no_lost_request_and_pins_nothing(expected_embeddings):
    assert len(CPUS) == 2, "this test needs two CPUs"
    expected, done = expected_embeddings(["hello"])[0], threading.Event()

    def client():
        while not done.is_set():
            status, reply, _ = post(server, "/v1/embeddings", {"input": "hello"})
            assert status == 200 and np.allclose(reply["data"][0]["embedding"], expected, atol=1e-4)

    def is_tuned_to(count):
        tuning = server.tuning()
        has_measured = any(entry["cpus"] == count and entry["measured"] for entry in tuning["capacity"])
        return has_measured and (tuning["cpus"], tuning["instances"], tuning["threads"]) == (count, count, 1)

    with Server(*MINILM, "--latency", "5m") as server, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for count in (1, 2, 1, 2):
                set_cpus(server.process.pid, CPUS[:count])
                wait_until(lambda count=count: is_tuned_to(count), f"it is tuned to {count}")
        finally:
            done.set()
        for finished in clients:
            finished.result()
        threads = Path(f"/proc/{server.process.pid}/task").iterdir()
        assert all(os.sched_getaffinity(int(thread.name)) == set(CPUS) for thread in threads)


def test_a_target_that_one_thread_cannot_meet_gets_more_threads():
    with Server(*MINILM, "--latency", "1ms") as server:

        def has_widened():
            assert post(server, "/v1/embeddings", {"input": LONG_TEXT})[0] == 200
            return server.tuning()["threads"] > 1

        wait_until(has_widened, "it tries more threads")
        assert post(server, "/v1/embeddings", {"input": LONG_TEXT})[0] == 200


def test_overload_is_refused_with_a_time_to_retry_and_sigterm_drains_the_rest():
    bulk = {"input": [LONG_TEXT] * 30}
    with Server(*MINILM, "--latency", "1ms", "--instances", 1, "--threads", 1) as server, ThreadPoolExecutor(1) as pool:
        admitted = pool.submit(post, server, "/v1/embeddings", bulk)
        wait_until(lambda: "gleaner_server_items_total 0" not in server.get("/metrics"), "the work has begun")
        status, reply, headers = post(server, "/v1/embeddings", {"input": "hi"})
        assert status == 503 and int(headers["Retry-After"]) >= 1 and "too busy" in reply["error"]["message"]
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            infer(server, "grpc", {"text": strings([LONG_TEXT] * 100)})

        server.process.send_signal(signal.SIGTERM)
        status, reply, _ = admitted.result()
        assert (status, len(reply["data"]), server.process.wait(60)) == (200, 30, 0)
