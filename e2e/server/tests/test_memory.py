"""Work in progress stays within the memory cap, and a client cannot hold the server up."""

import base64
import contextlib
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import post, tiny_text_model, write_json
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from test_batch import command, write_rows
from test_sources import failure
from test_tasks import outputs_alone

from support import models, samples
from support.process import PROGRAM, Server, environment, run, wait_until


def peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10


def together(count, request):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: request(), range(count)))


@pytest.mark.parametrize("start", [" " * 8000, "0123456789abcdef" * 1200 + " "], ids=["spaces", "hex"])
def test_long_texts_with_few_tokens_at_their_start_are_cut_in_the_right_place(tmp_path, start):
    write_json(tiny_text_model(tmp_path) / "tokenizer_config.json", {"model_max_length": 512})
    prose = "The ferry leaves at noon, and returns by six. " * 23_000
    text = (start + prose)[: 1 << 20]
    with Server("--model", tmp_path, "--task", "embedding", "--latency", "5m", "--memory", "256Mi") as server:
        replies = together(4, lambda: post(server, "/v1/embeddings", {"input": text}))
        assert peak_mib(server.process) < 256
    expected = outputs_alone(tmp_path, [text])[0].mean(0)
    for _, reply, _ in replies:
        np.testing.assert_allclose(reply["data"][0]["embedding"], expected / np.linalg.norm(expected), atol=1e-4)


def test_such_a_text_keeps_its_share_beside_a_query_that_would_fill_the_limit(tmp_path):
    write_json(tiny_text_model(tmp_path, labels=1) / "tokenizer_config.json", {"model_max_length": 16})
    query, text = "when " * 30, " " * 5000 + "at noon " * 500
    with Server("--model", tmp_path, "--task", "reranking", "--latency", "5m") as server:
        [result] = post(server, "/v1/rerank", {"query": query, "documents": [text]})[1]["results"]
    [[logit]] = outputs_alone(tmp_path, [(query, text)], 16)
    assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5)


def test_large_photographs_take_turns_and_one_that_cannot_fit_is_refused(tmp_path):
    write_json(models.save_pixel_sampler(tmp_path, 64) / "preprocessor_config.json", {"size": 8, "resample": 0})

    def classify(image):
        data = [base64.b64encode(image).decode()]
        body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": data}]}
        return post(server, "/v2/models/m/infer", body)

    flags = ["--task", "image-classification", "--latency", "5m", "--instances", 6, "--memory", "200Mi"]
    photograph = Image.new("RGB", (4800, 3600))
    with Server("--model", tmp_path, *flags) as server:
        baseline = samples.encoded(photograph, "PNG")
        assert [status for status, _, _ in together(6, lambda: classify(baseline))] == [200] * 6
        status, reply, _ = classify(samples.encoded(photograph, "JPEG", progressive=True))
        assert status == 413 and "the memory cap leaves" in reply["error"]
        assert peak_mib(server.process) < 200


def test_long_texts_get_only_the_instances_that_the_cap_has_room_for():
    flags = ["--model", models.MINILM, "--task", "embedding", "--latency", "5m", "--instances", 12]
    with Server(*flags, GLEANER_MEMORY="448Mi") as server:
        assert post(server, "/v1/embeddings", {"input": ["word " * 600] * 12})[0] == 200
        wait_until(lambda: server.tuning()["instances"] < 12, "there are fewer instances")
        assert peak_mib(server.process) < 448
    assert "the memory cap is 32 MiB" in failure(*flags, "--memory", "32Mi")


def test_a_model_that_outgrows_the_cap_while_it_loads_is_refused_before_it_does(tmp_path):
    """The file is tiny, but ONNX Runtime folds its constants into 512 MiB."""
    shape = numpy_helper.from_array(np.array([1 << 23]), "shape")
    nodes, last = [], "x"
    for index in range(16):
        value = numpy_helper.from_array(np.array([index + 1], np.float32))
        nodes.append(helper.make_node("ConstantOfShape", ["shape"], [f"c{index}"], value=value))
        nodes.append(helper.make_node("Max", [last, f"c{index}"], [last := f"y{index}"]))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1 << 23])] for name in ("x", last)]
    models.save(helper.make_graph(nodes, "swelling", *ends, [shape]), tmp_path)
    said = failure("--model", tmp_path, "--memory", "200Mi")
    assert "does not fit while it loads" in said and "the memory cap is 200 MiB" in said


def test_a_burst_of_large_bodies_gets_answers_and_refusals_but_no_resets(tiny):
    body = b'{"input": "hello"' + b" " * (8 << 20) + b"}"
    with Server("--model", tiny, "--task", "embedding", "--latency", "5m", "--memory", "256Mi") as server:
        assert {status for status, _, _ in together(32, lambda: post(server, "/v1/embeddings", body))} <= {200, 503}
        assert post(server, "/v1/embeddings", body)[0] == 200
        assert post(server, "/v1/embeddings", body * 5)[0] == 413
        assert peak_mib(server.process) < 256


def test_connections_with_no_request_do_not_hold_up_a_shutdown(tiny):
    with Server("--model", tiny, "--task", "embedding") as server:
        host, port = server.address.split(":")
        with socket.create_connection((host, port)), socket.create_connection((host, port)) as half_header:
            half_header.sendall(b"POST /v1/embeddings HTTP/1.1\r\nHost")
            server.get("/readyz")
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        assert "still open" not in server.log.read_text()


def test_wide_parquet_rows_are_decoded_a_few_at_a_time(tiny, tmp_path):
    rows = pa.table({"text": ["a"] * 200, "page": ["x" * 1_000_000] * 200})
    pq.write_table(rows, tmp_path / "in.parquet", compression="zstd")
    line = map(str, command(tiny, tmp_path / "in.parquet", tmp_path / "out", "--memory", "256Mi"))
    job = subprocess.Popen([PROGRAM, *line], env=environment())
    peak = 0
    while job.poll() is None:
        # The line is gone once the process has ended.
        with contextlib.suppress(TypeError):
            peak = peak_mib(job)
        time.sleep(0.01)
    assert job.returncode == 0 and 0 < peak < 256


def test_a_part_whose_results_would_not_fit_is_refused_before_it_is_begun(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"text": "a"}] * 65536)
    done = run(*command(models.MINILM, source, tmp_path / "out", "--rows-per-part", 65536, "--memory", "448Mi"))
    assert done.returncode == 1 and "lower --rows-per-part" in done.stderr
