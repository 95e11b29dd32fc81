import contextlib
import json
import queue
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc

from harness.load import offer
from harness.node import STOCK_MHZ, Router, agent
from harness.process import DIRECT, wait_until
from harness.servers import Triton

SLO = [{"metric": "Latency", "percentile": 99, "target": "2s"}]


def infer(port, model, number=0, **parameters):
    inputs = [{"name": "IN", "shape": [1, 1], "datatype": "INT32", "data": [number]}]
    body = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    with DIRECT.open(f"http://127.0.0.1:{port}/v2/models/{model}/infer", body, timeout=120) as response:
        return json.load(response)["outputs"][0]["data"][0]


def tensors(number, shape=(1, 1)):
    return [grpc.InferInput("IN", list(shape), "INT32").set_data_from_numpy(np.full(shape, number, np.int32))]


@contextlib.contextmanager
def stream(port):
    """Yields a gRPC client with an open stream, and a function that waits for the stream's next number."""
    answers = queue.Queue()

    def receive():
        result, error = answers.get(timeout=120)
        assert error is None
        return result.as_numpy("OUT").item()

    with grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
        client.start_stream(lambda result, error: answers.put((result, error)))
        yield client, receive


def answered(replicas, model):
    return np.array([it.page().sum("nv_inference_request_success", model=model) for it in replicas])


@pytest.fixture(scope="module")
def pair(node):
    with Triton(node, 0, "batched", "total") as one, Triton(node, 1, "batched", "total") as other:
        yield [one.ready(), other.ready()]


def test_a_batched_model_gets_a_lower_clock_and_keeps_its_target(node):
    with Triton(node, 2, "batched") as triton, agent(node, [replica := triton.ready()], SLO) as governor:
        # The lowest clock can answer only 8.5 requests a second.
        clocks = []
        count = len(offer(lambda: infer(replica.port, "batched"), 12, 30, lambda: clocks.append(node.clock(replica))))
        p99 = replica.page().sum("nv_inference_request_summary_us", quantile=0.99) / 1e6
        mhz = statistics.mean(clocks[count // 2 :])
        print(f"\nTriton: p99 of {p99:.2f} s against 2 s, at a mean of {mhz:.0f} MHz against {STOCK_MHZ}")
        assert governor.reason(replica) == "Governed"
        assert p99 <= 2
        assert mhz < 0.75 * STOCK_MHZ
    assert node.lock(replica) is None


def test_a_load_test_of_800_requests_leaves_a_profile_though_readings_are_missed(node):
    slo = [{"metric": "Latency", "percentile": 99, "target": "300ms"}]
    with Triton(node, 2, "batched") as triton, agent(node, [replica := triton.ready()], slo) as governor:

        def send(number):
            if number == 450:
                triton.process.send_signal(signal.SIGSTOP)
                wait_until(lambda: governor.reason(replica) == "NoMetrics", "a reading is missed")
                triton.process.send_signal(signal.SIGCONT)
            infer(replica.port, "batched")

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(send, range(800)))
        top = wait_until(lambda: governor.learned(replica), "a profile is reported", 70)["points"][-1]
        # At the top clock, a full batch of four takes 70 ms. Too high a capacity would make answers late.
        assert top["clockMHz"] == STOCK_MHZ
        assert 0 < top["requestsPerSecond"] < 1.2 * 4 / 0.07


def test_an_ensemble_counts_each_request_once_and_its_steps_queue_raises_the_clock(node):
    with Triton(node, 2, "echo", "batched", "pipeline") as triton:
        replica = triton.ready()
        with agent(node, [replica], SLO) as governor:

            def counted():
                return governor.page().sum("gleaner_service_gpu_requests_total")

            count = len(offer(lambda: infer(replica.port, "pipeline"), 4, 8))
            assert replica.page().sum("nv_inference_request_success") == 3 * count
            wait_until(lambda: node.clock(replica) < STOCK_MHZ / 2 and counted() >= count, "the clock is low")
            assert counted() == count

            # No request ends while the first holds the GPU, so only the second step's queue tells of the others.
            with ThreadPoolExecutor(61) as pool:
                burst = [pool.submit(infer, replica.port, "pipeline", 4000)]
                wait_until(lambda: answered([replica], "echo") > count, "the first request is under way")
                burst += [pool.submit(infer, replica.port, "pipeline") for _ in range(60)]
                wait_until(lambda: node.clock(replica) == STOCK_MHZ or burst[0].done(), "the clock is raised")
                page = replica.page()
                assert page.sum("nv_inference_request_success", model="pipeline") == count
                assert page.sum("nv_inference_pending_request_count", model="pipeline") == 0
                assert governor.reason(replica) == "Governed"
            wait_until(lambda: counted() >= count + len(burst), "the burst is counted")
            assert counted() == count + len(burst)


def test_a_model_that_returns_before_its_work_is_done_keeps_the_stock_clock(node):
    with Triton(node, 2, "early") as triton:
        replica = triton.ready()
        with agent(node, [replica], SLO) as governor, stream(replica.grpc_port) as (client, receive):

            def generate():
                client.async_stream_infer("early", tensors(20, shape=(1,)))
                assert [receive() for _ in range(20)] == list(range(20))

            wait_until(lambda: generate() or governor.reason(replica) == "ImplausibleMetrics", "the agent doubts", 60)
            for _ in range(3):
                generate()
                assert governor.reason(replica) == "ImplausibleMetrics"
                assert node.lock(replica) is None
                assert governor.page().values("gleaner_gpu_wanted_clock_hertz") == []
        # Each answer took a second or more.
        assert replica.page().sum("nv_inference_request_summary_us", quantile=0.5) < 200_000


def test_a_grpc_stream_stays_on_one_replica_and_runs_once(node, pair):
    with Router(node, pair, [{"metric": "Latency", "percentile": 99, "target": "300ms"}]) as router:
        # After quick answers, a silent stream looks like a replica that has stalled.
        offer(lambda: infer(router.port, "batched"), 10, 2)
        before = answered(pair, "batched")
        with stream(router.port) as (client, receive):
            time.sleep(1.5)
            for milliseconds in [1500, 1, 2, 3, 1500, 4, 5, 6]:
                client.async_stream_infer("batched", tensors(milliseconds))
                assert receive() == milliseconds
        wait_until(lambda: sum(answered(pair, "batched") - before) >= 8, "Triton has counted them")
        assert sorted(answered(pair, "batched") - before) == [0, 8]
        assert sum(router.page().values("gleaner_router_retries_total")) == 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_sequence_stays_on_one_replica_through_any_router(node, pair, protocol):
    def over_http(port, number, **sequence):
        return infer(port, "total", number, **sequence)

    def over_grpc(port, number, **sequence):
        with grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return client.infer("total", tensors(number), **sequence).as_numpy("OUT").item()

    send, first_id = {"http": (over_http, 100), "grpc": (over_grpc, 200)}[protocol]
    with Router(node, pair, SLO) as one, Router(node, pair, SLO) as other, ThreadPoolExecutor(8) as pool:

        def totals(id):
            steps = zip([1, 2, 3, 4], [one, other, one, other], strict=True)
            return [send(it.port, n, sequence_id=id, sequence_start=n == 1, sequence_end=n == 4) for n, it in steps]

        before = answered(pair, "total")
        assert list(pool.map(totals, range(first_id, first_id + 16))) == [[1, 3, 6, 10]] * 16
        assert all(answered(pair, "total") > before)
