"""The real clients against the server, and its answers against Python's ONNX Runtime."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from conftest import post
from onnx import TensorProto, helper, numpy_helper
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import models, samples
from support.process import Server

TEXTS = [*samples.paragraphs()[:6], "", "naïve 猫 🐈", "word " * 20_000]
TYPES = [np.dtype(name) for name in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "O"]]
PROTOCOLS = ["json", "binary", "grpc"]


def infer(server, protocol, arrays, outputs=(), model="m", binary_output=True):
    library = tritonclient.grpc if protocol == "grpc" else tritonclient.http
    form = {} if protocol == "grpc" else {"binary_data": protocol == "binary"}
    inputs = [library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array, **form)
    form = form if binary_output else {"binary_data": False}
    wanted = [library.InferRequestedOutput(name, **form) for name in outputs]
    with library.InferenceServerClient(server.address) as client:
        return client.infer(model, inputs, outputs=wanted or None, request_id="42")


def strings(values):
    return np.array([value if isinstance(value, bytes) else value.encode() for value in values], dtype=object)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Gives back a matrix of each type."""
    info = [(dtype.name, helper.np_dtype_to_tensor_dtype(dtype)) for dtype in TYPES]
    inputs = [helper.make_tensor_value_info(name, kind, ["n", 2]) for name, kind in info]
    outputs = [helper.make_tensor_value_info(f"same_{name}", kind, ["n", 2]) for name, kind in info]
    nodes = [helper.make_node("Identity", [name], [f"same_{name}"]) for name, _ in info]
    folder = models.save(helper.make_graph(nodes, "echo", inputs, outputs), tmp_path_factory.mktemp("echo"))
    with Server("--model", folder, "--latency", "5m") as server:
        yield server


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """Looks indices up in a table of three."""
    table = numpy_helper.from_array(np.array([10, 20, 30], np.float32), "table")
    inputs = [helper.make_tensor_value_info("index", TensorProto.INT32, ["n", 2])]
    outputs = [helper.make_tensor_value_info("value", TensorProto.FLOAT, ["n", 2])]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "index"], ["value"])], "g", inputs, outputs, [table]
    )
    with Server("--model", models.save(graph, tmp_path_factory.mktemp("lookup")) / "model.onnx") as server:
        yield server


@pytest.mark.parametrize("library", [tritonclient.http, tritonclient.grpc])
def test_health_and_metadata(minilm, library):
    form = {"as_json": True} if library is tritonclient.grpc else {}
    with library.InferenceServerClient(minilm.address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("m") and client.is_model_ready("m", "1") and not client.is_model_ready("other")
        assert client.get_server_metadata(**form)["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("m", **form)
    assert [(tensor["name"], tensor["datatype"]) for tensor in metadata["inputs"] + metadata["outputs"]] == [
        ("text", "BYTES"),
        ("embedding", "FP32"),
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_embeddings_match_python(minilm, expected_embeddings, protocol):
    result = infer(minilm, protocol, {"text": strings(TEXTS)}, ["embedding"])
    np.testing.assert_allclose(result.as_numpy("embedding"), expected_embeddings(TEXTS), atol=1e-4)
    response = result.get_response()
    assert (response.id if protocol == "grpc" else response["id"]) == "42"


@pytest.mark.parametrize("form", ["float", "base64", None])
def test_openai_embeddings_match_python(minilm, expected_embeddings, form):
    client = openai.OpenAI(base_url=f"{minilm.url}/v1", api_key="unused")
    reply = client.embeddings.create(model="m", input=TEXTS, **({"encoding_format": form} if form else {}))
    vectors = [item.embedding for item in reply.data]
    if form == "base64":
        vectors = [np.frombuffer(base64.b64decode(vector), "<f4") for vector in vectors]
    np.testing.assert_allclose(vectors, expected_embeddings(TEXTS), atol=1e-4)
    assert reply.usage.prompt_tokens > 512 and [model.id for model in client.models.list()] == ["m"]
    with pytest.raises(openai.NotFoundError, match="this server has"):
        client.embeddings.create(model="other", input="a")
    with pytest.raises(openai.BadRequestError, match="token IDs"):
        client.embeddings.create(model="m", input=[[1, 2]])


def test_results_do_not_depend_on_batch_mates(minilm, expected_embeddings):
    def counts():
        lines = dict(line.rsplit(" ", 1) for line in minilm.get("/metrics").splitlines())
        return np.array([float(lines.get(f"gleaner_server_{name}_total", 0)) for name in ("items", "batches")])

    texts, before = [text[: 20 + index % 40] for index, text in enumerate(samples.paragraphs()[:480])], counts()
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda at: post(minilm, "/v1/embeddings", {"input": texts[at : at + 10]}), range(0, 480, 10))
        vectors = [item["embedding"] for _, reply, _ in replies for item in reply["data"]]
    items, batches = counts() - before
    assert batches < items, "nothing was batched"
    np.testing.assert_allclose(vectors, expected_embeddings(texts), atol=1e-4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_raw_tensors_of_every_type_come_back_unchanged(echo, protocol):
    def extremes(dtype):
        if dtype.kind in "iu":
            return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
        return strings(["é", ""]).reshape(1, 2) if dtype.kind == "O" else np.array([[0, 1.5]], dtype)

    arrays = {dtype.name: extremes(dtype) for dtype in TYPES}
    result = infer(echo, protocol, arrays, [f"same_{name}" for name in arrays])
    for name, array in arrays.items():
        returned = result.as_numpy(f"same_{name}")
        np.testing.assert_array_equal(strings(returned[0]) if name == "object" else returned[0], array[0])


def test_doubles_in_json_come_back_to_their_last_bit(echo):
    arrays = {it.name: strings(["", ""]).reshape(1, 2) if it.kind == "O" else np.zeros((1, 2), it) for it in TYPES}
    for pair in np.random.default_rng(1).random((20, 1, 2)):
        returned = infer(echo, "json", arrays | {"float64": pair}, ["same_float64"], binary_output=False)
        np.testing.assert_array_equal(returned.as_numpy("same_float64"), pair)


def tensor(**changes):
    return {"inputs": [{"name": "index", "datatype": "INT32", "shape": [1, 2], "data": [[0, 2]]} | changes]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (tensor(name="indx"), 'no input "indx"; its inputs are ["index"]'),
        (tensor(datatype="INT64"), "must be INT32, not INT64"),
        (tensor(datatype="int"), "not a datatype"),
        (tensor(shape=[2]), "has the shape [2], and the model takes [-1, 2]"),
        (tensor(shape=[2, 2]), "has 2 elements, but its shape [2, 2] needs 4"),
        (tensor(shape=[-1, 2]), "impossible shape"),
        (tensor(shape=[2**31, 2**31, 2**31]), "impossible shape"),
        (tensor(data=[0, 1.5]), "the number 1.5"),
        (tensor(data=[0, 2**40]), "INT32 can hold"),
        (tensor(data=[0, 7]), "the model refused the inputs"),
        (tensor() | {"outputs": [{"name": "v"}]}, 'no output "v"'),
        ({"inputs": []}, "must be given once"),
        (json.dumps(tensor()).encode()[:-9], "cut short"),
        (b"\xff\x00", "not valid"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(lookup, body, cause):
    status, reply, _ = post(lookup, "/v2/models/m/infer", body)
    assert status == 400 and cause in reply["error"]
    assert post(lookup, "/v2/models/m/versions/1/infer", tensor())[1]["outputs"][0]["data"] == [10, 30]


def test_grpc_refusals_have_their_codes(lookup):
    with pytest.raises(InferenceServerException, match="INVALID_ARGUMENT.*must be INT32"):
        infer(lookup, "grpc", {"index": np.zeros((1, 2), np.float32)})
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        infer(lookup, "grpc", {"index": np.zeros((1, 2), np.int32)}, model="other")


@pytest.mark.parametrize(("promised", "answer"), [(100, b"400"), (33 << 20, b"413")])
def test_a_truncated_or_oversized_body_is_refused(lookup, promised, answer):
    host, port = lookup.address.split(":")
    with socket.create_connection((host, port), timeout=20) as connection:
        connection.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n{" % promised)
        if answer == b"400":
            connection.shutdown(socket.SHUT_WR)
        assert connection.recv(4096).split()[1] == answer


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(["a"] * 2049, "limit is 2048"), ("a" * (1 << 20 | 1), "limit is 1048576")],
    ids=["items", "text"],
)
def test_limits_are_named(minilm, texts, cause):
    status, reply, _ = post(minilm, "/v1/embeddings", {"input": texts})
    assert status == 413 and cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["fine", "cut \ud83d"], "item 1: a string has half of a UTF-16 surrogate pair"),
        ("\ude00 cut", "surrogate"),
        (["fine", None], "item 1: null is not a string"),
        ([[791, 52650]], "check_embedding_ctx_length=False"),
        ({"text": "a"}, "must be a string or a list of strings"),
    ],
    ids=range(5),
)
def test_a_refused_text_gets_its_true_cause(minilm, texts, cause):
    status, reply, _ = post(minilm, "/v1/embeddings", {"input": texts})
    assert status == 400 and cause in reply["error"]["message"]


def test_a_raw_output_that_json_cannot_carry_is_refused_as_json_and_sent_as_binary(echo):
    arrays = {it.name: strings(["", ""]).reshape(1, 2) if it.kind == "O" else np.zeros((1, 2), it) for it in TYPES}
    arrays["float32"][0, 0] = np.nan
    assert np.isnan(infer(echo, "binary", arrays, ["same_float32"]).as_numpy("same_float32")[0, 0])
    with pytest.raises(InferenceServerException, match="JSON cannot carry"):
        infer(echo, "binary", arrays, ["same_float32"], binary_output=False)
