"""`--precision int8`, and models that come quantised."""

import json
import re

import numpy as np
import onnx
import pytest
from conftest import post, tiny_text_model
from onnx import TensorProto, helper, numpy_helper
from test_batch import TEXTS, command, numbered, read, succeed, write_rows

from support import models
from support.process import Server, run, wait_until

INT8 = ["--precision", "int8"]


def embed(server, texts):
    status, reply, _ = post(server, "/v1/embeddings", {"input": texts})
    assert status == 200, reply
    return np.array([it["embedding"] for it in reply["data"]], np.float32)


def gauge(server, name):
    return float(re.search(rf"^gleaner_server_{name} (\S+)", server.get("/metrics"), re.MULTILINE)[1])


def with_layers(folder, nodes, weights, **saving):
    """The tiny model, with these nodes between its embeddings, `x`, and its output, `y`."""
    model = onnx.load(tiny_text_model(folder) / "model.onnx")
    model.graph.node[-1].output[0] = "x"
    model.graph.node.extend([*nodes, helper.make_node("Identity", ["y"], ["last_hidden_state"])])
    model.graph.initializer.extend(weights)
    onnx.save(model, folder / "model.onnx", **saving)
    return folder


def random(name, *shape):
    return numpy_helper.from_array(np.random.default_rng(list(name.encode())).normal(size=shape).astype("f"), name)


@pytest.fixture
def linear(tmp_path):
    return with_layers(tmp_path / "linear", [helper.make_node("MatMul", ["x", "m"], ["y"])], [random("m", 8, 8)])


def test_minilm_stays_close_to_fp32_and_answers_alike_however_it_is_run(tmp_path, expected_embeddings):
    texts = TEXTS[:48]
    flags = ["--model", models.MINILM, "--task", "embedding", *INT8, "--memory", "300Mi", "--latency", "1ms"]
    with Server(*flags) as server:
        together = embed(server, texts)
        assert 0.995 < gauge(server, "int8_agreement") < 0.9999 and gauge(server, "int8_speedup") > 0
        assert re.search(r"agreement=0\.99\d+ speedup=\d", server.log.read_text())
        np.testing.assert_array_equal(np.concatenate([embed(server, text) for text in texts[:8]]), together[:8])
    assert 0.995 < (together * expected_embeddings(texts)).sum(1).mean() < 0.9999

    succeed(models.MINILM, write_rows(tmp_path / "in.jsonl", numbered(48)), tmp_path / "out", *INT8)
    np.testing.assert_array_equal(np.float32([row["embedding"] for row in read(tmp_path / "out")]), together)


def test_a_session_with_more_threads_is_in_int8_too(linear):
    with Server("--model", linear, "--task", "embedding", *INT8, "--latency", "1us") as server:
        before = embed(server, TEXTS[0])
        wait_until(lambda: embed(server, TEXTS[0]).size and server.tuning()["threads"] > 1, "it has more threads")
        np.testing.assert_array_equal(embed(server, TEXTS[0]), before)


def test_a_model_that_comes_quantised_gives_each_item_the_same_result_in_any_batch():
    flags = ["--model", models.MINILM, "--file", "onnx/model_quantized.onnx", "--task", "embedding"]
    texts = [f"The ferry leaves at {hour}{'!' * (hour % 2)}" for hour in range(12)]
    with Server(*flags, "--latency", "5m") as server:
        np.testing.assert_array_equal(embed(server, texts), np.concatenate([embed(server, text) for text in texts]))


@pytest.mark.parametrize(("first", "second"), [("fp32", "int8"), ("int8", "fp32")])
def test_a_job_resumes_only_in_its_own_precision(tmp_path, linear, first, second):
    job = (linear, write_rows(tmp_path / "in.jsonl", numbered(8)), tmp_path / "out", "--rows-per-part", 2)
    succeed(*job, "--precision", first, "--shards", 2)
    refused = run(*command(*job, "--precision", second, "--shards", 2, "--shard", 1))
    assert refused.returncode == 1 and f"made with --precision {first}" in refused.stderr
    succeed(*job, "--precision", first, "--shards", 2, "--shard", 1)
    assert json.loads((tmp_path / "out/_SUCCESS").read_text())["rows"] == 8


@pytest.mark.parametrize("saving", [{}, {"save_as_external_data": True, "size_threshold": 0}], ids=["whole", "parts"])
def test_shared_weights_and_products_and_subgraphs_keep_their_meaning(tmp_path, saving):
    branch = helper.make_graph(
        [helper.make_node("MatMul", ["c", "m"], ["inner"])],
        "branch",
        [],
        [helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)],
    )
    nodes = [
        helper.make_node("MatMul", ["x", "m"], ["a"]),
        helper.make_node("Add", ["a", "bias"], ["biased"]),
        helper.make_node("Identity", ["m"], ["alias"]),
        helper.make_node("MatMul", ["biased", "alias"], ["b"]),
        helper.make_node("Add", ["bias", "b"], ["fused"]),
        helper.make_node("MatMul", ["x", "listed"], ["d"]),
        helper.make_node("Sum", ["a", "fused", "d"], ["c"]),
        helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch),
    ]
    listed = helper.make_tensor("listed", TensorProto.FLOAT, [8, 8], np.linspace(-3, 3, 64))
    weights = [random("m", 8, 8), random("bias", 8), listed, helper.make_tensor("yes", TensorProto.BOOL, [], [True])]
    flags = ["--model", with_layers(tmp_path, nodes, weights, **saving), "--task", "embedding", "--latency", "5m"]
    with Server(*flags) as exact, Server(*flags, *INT8) as rounded:
        assert 0 < np.abs(embed(exact, TEXTS[:8]) - embed(rounded, TEXTS[:8])).max() < 0.03


def refusal(model, task, *flags):
    done = run("serve", "--listen", "127.0.0.1:0", "--model", model, "--task", task, *INT8, *flags)
    assert done.returncode == 1
    return done.stderr


def test_a_model_that_int8_would_spoil_is_refused(tmp_path):
    # The result is the small difference of two large products.
    large = numpy_helper.to_array(random("large", 8, 8)) * 50
    weights = [numpy_helper.from_array(large, "m"), numpy_helper.from_array(large + np.eye(8, dtype="f"), "n")]
    nodes = [helper.make_node("MatMul", ["x", name], [f"x{name}"]) for name in "mn"]
    with_layers(tmp_path, [*nodes, helper.make_node("Sub", ["xn", "xm"], ["y"])], weights)
    assert re.search(r"with fp32 is \S+, which is below --min-agreement 0.99", refusal(tmp_path, "embedding"))
    with Server("--model", tmp_path, "--task", "embedding", *INT8, "--min-agreement", 0) as server:
        assert gauge(server, "int8_agreement") < 0.99


def test_what_cannot_be_quantised_is_refused_by_name(tmp_path, tiny, linear):
    assert "--task tensors" in refusal(linear, "tensors")
    assert "no fp32 MatMul" in refusal(tiny, "embedding")
    assert "quantised already" in refusal(models.MINILM, "embedding", "--file", "onnx/model_quantized.onnx")
    assert "another --cache" in refusal(linear, "embedding", "--cache", linear / "model.onnx/cache")

    nodes = [helper.make_node("Conv", ["pixels", "kernel"], ["logits"])]
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["b", 3, 8, 8])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["b", 2, 1, 1])
    folder = models.save(helper.make_graph(nodes, "cnn", [pixels], [logits], [random("kernel", 2, 3, 8, 8)]), tmp_path)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert "more weights in Conv operators" in refusal(folder, "image-classification")
