import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
import types
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.load import offer
from harness.node import GPUS, STOCK_MHZ, Router, agent
from harness.process import DIRECT, HERE, get, wait_until
from harness.servers import Vllm

# Each target is a bound of vLLM's histogram, so its own buckets say exactly how many were late.
TARGETS = {"vllm:time_to_first_token_seconds": 2.5, "vllm:inter_token_latency_seconds": 0.2}
SLO = [
    {"metric": "TimeToFirstToken", "percentile": 99, "target": "2500ms"},
    {"metric": "InterTokenLatency", "percentile": 99, "target": "200ms"},
]
WORDS = ["sun", "rain", "wind", "snow", "tree", "river", "stone", "bird", "fish", "road", "house", "field"]
# The executor generates only this token.
WORD = " word"
GENERATED = "vllm:generation_tokens_total"
SEEDS = itertools.count()


def says(role, words):
    """Returns a message of so many tokens, which shares no prefix with any other."""
    return {"role": role, "content": " ".join(random.Random(next(SEEDS)).choices(WORDS, k=words))}


def request(port, messages, tokens, is_streamed):
    body = {"model": "chat", "messages": messages, "max_tokens": tokens, "stream": is_streamed}
    post = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
    post.add_header("Content-Type", "application/json")
    return DIRECT.open(post, timeout=300)


def answer(port, messages, tokens, is_streamed=True):
    """Returns the text of an answer, which must be whole."""
    with request(port, messages, tokens, is_streamed) as response:
        if is_streamed:
            *events, last = (line.removeprefix(b"data: ") for line in response if line.strip())
            assert last.strip() == b"[DONE]"
            text = "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events)
        else:
            text = json.load(response)["choices"][0]["message"]["content"]
    assert text == WORD * tokens
    return text


def totals(replicas, metric, **labels):
    return np.array([replica.page().sum(metric, **labels) for replica in replicas])


def wait_until_idle(replicas):
    gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting"]
    wait_until(lambda: not any(totals(replicas, gauge).any() for gauge in gauges), "vLLM is idle")


@pytest.fixture(scope="module")
def servers(node):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Vllm(node, index)) for index in range(GPUS)]
        for server in started:
            # The first request loads the chat template, which no later one waits for.
            answer(server.ready().port, [says("user", 5)], 2)
        yield started


@pytest.fixture
def replicas(servers):
    return [server.replica for server in servers]


@pytest.fixture(scope="module")
def governed(node, servers):
    """What was seen while one replica, with no profile, was governed under 90 s of load through the router."""
    replica = servers[0].replica
    with agent(node, [replica], SLO) as governor, Router(node, [replica], SLO) as router:
        seen = types.SimpleNamespace(before=replica.page(), clocks=[])
        # At the lowest clock, such a prompt holds every stream up for 330 ms.
        answers = offer(
            lambda: answer(router.port, [says("user", 400)], 60),
            1.5,
            90,
            lambda: seen.clocks.append(node.clock(replica)),
        )
        seen.tokens = 60 * len(answers)
        wait_until(lambda: governor.page().sum("gleaner_service_gpu_requests_total") >= len(answers), "all is counted")
        seen.after, seen.agent, seen.reason = replica.page(), governor.page(), governor.reason(replica)
    return seen


def test_with_no_profile_the_clock_is_lowered_and_the_token_targets_hold(governed):
    def growth(metric, **labels):
        return governed.after.sum(metric, **labels) - governed.before.sum(metric, **labels)

    late = {name: 1 - growth(f"{name}_bucket", le=at) / growth(f"{name}_count") for name, at in TARGETS.items()}
    mhz = statistics.mean(governed.clocks[len(governed.clocks) // 2 :])
    print(f"\nvLLM: a mean of {mhz:.0f} MHz against {STOCK_MHZ}; late:", *(f"{it:.2%}" for it in late.values()))
    assert governed.reason == "Governed"
    assert max(late.values()) <= 0.01, late
    assert mhz < 0.75 * STOCK_MHZ


def test_tokens_and_their_energy_are_accounted(governed):
    tokens = governed.agent.sum("gleaner_service_gpu_output_tokens_total")
    joules = governed.agent.sum("gleaner_service_gpu_energy_joules_total")
    print(f"\nvLLM: {joules / tokens:.2f} simulated joules a token")
    assert tokens == governed.tokens == governed.after.sum(GENERATED) - governed.before.sum(GENERATED)
    # The simulated GPU draws 55 W when it is idle.
    assert joules > 55 * 85


def test_reading_costs_at_most_three_percent_of_the_api_process(node, servers):
    server, pages = servers[0], 300
    # For so tight a target, the agent would read a page that cost nothing twenty times a second.
    with agent(node, [server.replica], [{"metric": "TimeToFirstToken", "percentile": 99, "target": "250ms"}]):
        began, reads = time.monotonic(), server.metrics_reads()
        offer(lambda: answer(server.replica.port, [says("user", 20)], 20), 1, 20)
        rate = (server.metrics_reads() - reads) / (time.monotonic() - began)
    before = server.api_cpu_seconds()
    for _ in range(pages):
        get(server.replica.port, "/metrics")
    page_seconds = (server.api_cpu_seconds() - before) / pages
    print(f"\nvLLM: {rate:.2f} reads a second, at {page_seconds * 1e3:.1f} ms of CPU, are {rate * page_seconds:.1%}")
    assert 0 < rate * page_seconds <= 0.03


def chat(ports, system, turns=4, tokens=30):
    """Holds a conversation whose turns take the routers in turn, and returns the tokens that it was sent."""
    messages = [system]
    for turn, port in zip(range(turns), itertools.cycle(ports)):
        messages.append(says("user", 150))
        messages.append({"role": "assistant", "content": answer(port, messages, tokens, is_streamed=turn != 2)})
    return turns * tokens


def test_chats_on_three_replicas_generate_no_token_twice_and_keep_their_prefix_cache(node, replicas):
    def hit_rate(replicas):
        metrics = [GENERATED, "vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"]
        before = np.array([totals(replicas, metric) for metric in metrics])
        system = says("system", 60)
        with Router(node, replicas, SLO) as one, Router(node, replicas, SLO) as other:
            received = sum(offer(lambda: chat([one.port, other.port], system), 2, 15))
        wait_until_idle(replicas)
        generated, hits, queries = np.array([totals(replicas, metric) for metric in metrics]) - before
        assert generated.sum() == received
        assert generated.all(), "a replica had no part in it"
        return hits.sum() / queries.sum()

    alone = hit_rate(replicas[:1])
    with agent(node, replicas, SLO):
        spread = hit_rate(replicas)
    print(f"\nvLLM: the prefix cache hits {alone:.1%} with one replica, and {spread:.1%} with three")
    assert alone > 0.5
    assert spread >= 0.9 * alone


def test_an_unstreamed_answer_far_longer_than_the_target_is_generated_once(node, replicas):
    before = totals(replicas, GENERATED)
    with Router(node, replicas, [{"metric": "Latency", "percentile": 99, "target": "2s"}]) as router:
        # After quick answers, a long one looks like a replica that has stalled.
        quick = offer(lambda: answer(router.port, [says("user", 20)], 3, is_streamed=False), 6, 3)
        answer(router.port, [says("user", 20)], 400, is_streamed=False)
    wait_until_idle(replicas)
    assert sum(totals(replicas, GENERATED) - before) == 3 * len(quick) + 400


def test_a_router_that_gets_sigterm_cuts_no_stream(node, replicas):
    with Router(node, replicas, SLO) as router, ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(answer, router.port, [says("user", 20)], 400, index > 0) for index in range(6)]
        wait_until(lambda: totals(replicas, "vllm:num_requests_running").sum() == 6, "all are generating")
        router.process.terminate()
        assert not any(it.done() for it in answers)
        assert all(it.result() for it in answers)
        assert router.process.wait(60) == 0


def test_the_prestop_hook_returns_only_when_vllm_is_idle(replicas):
    replica = replicas[0]
    hook = (HERE.parents[1] / "operator/src/online/gpu_template/wait_until_idle.py").read_text()
    before = totals([replica], GENERATED)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(answer, replica.port, [says("user", 20)], 400)
        wait_until(lambda: totals([replica], "vllm:num_requests_running").any(), "it is generating")
        subprocess.run([sys.executable, "-c", hook, str(replica.port), "/metrics"], check=True, timeout=120)
        assert totals([replica], GENERATED) - before == 400
