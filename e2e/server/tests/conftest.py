import json
import os
import shutil
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow.fs
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import models, reference
from support.process import Server, free_port, is_listening, wait_until


def post(server, path, body, headers=None):
    """The status, the JSON and the headers of the answer."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers or {}))
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, json.load(response), response.headers


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def tiny_text_model(folder, labels=None, vocabulary=30522):
    """Random embeddings of MiniLM's tokens. With `labels`, a masked sum of them goes to logits."""
    chance = np.random.default_rng(1)
    weights = {"words": chance.normal(size=(vocabulary, 8)), "segments": chance.normal(size=(2, 8))}
    nodes = [
        helper.make_node("Gather", ["words", "input_ids"], ["w"]),
        helper.make_node("Gather", ["segments", "token_type_ids"], ["s"]),
        helper.make_node("Add", ["w", "s"], ["last_hidden_state"]),
    ]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["b", "t", 8])
    if labels:
        weights["head"] = chance.normal(size=(8, labels)) / 20
        nodes += [
            helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
            helper.make_node("Einsum", ["mask", "last_hidden_state"], ["sum"], equation="bt,btd->bd"),
            helper.make_node("MatMul", ["sum", "head"], ["logits"]),
        ]
        output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["b", labels])
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["b", "t"]) for name in names]
    initializers = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    models.save(helper.make_graph(nodes, "tiny", inputs, [output], initializers), folder)
    shutil.copy(models.MINILM / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_text_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    return models.export_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def minilm():
    with Server("--model", models.MINILM, "--task", "embedding", "--latency", "5m") as server:
        yield server


@pytest.fixture(scope="session")
def expected_embeddings():
    """Python's ONNX Runtime on MiniLM, one text at a time."""
    session, tokenizer = reference.session(models.MINILM / "onnx/model.onnx"), reference.tokenizer(models.MINILM)
    return lambda texts: np.concatenate([reference.embed(session, [tokenizer.encode(text)]) for text in texts])


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """SeaweedFS with a bucket named data: a client, and the variables with which to reach it."""
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    keys = {"accessKey": "test-key", "secretKey": "test-secret"}
    write_json(folder / "s3.json", {"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]})
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    command = [Path(os.environ["SEAWEEDFS"]) / "bin/weed", "server", f"-dir={folder}", *ports]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=16"]
    command += ["-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    command += [f"-s3.config={folder}/s3.json", "-volume.max=64", "-volume.minFreeSpace=0"]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as weed:
        try:
            wait_until(lambda: is_listening(port), "SeaweedFS listens")
            endpoint = f"http://127.0.0.1:{port}"
            client = pyarrow.fs.S3FileSystem(
                access_key=keys["accessKey"],
                secret_key=keys["secretKey"],
                endpoint_override=endpoint,
                region="us-east-1",
                allow_bucket_creation=True,
            )
            client.create_dir("data")
            variables = {"AWS_ACCESS_KEY_ID": keys["accessKey"], "AWS_SECRET_ACCESS_KEY": keys["secretKey"]}
            yield client, variables | {"AWS_ENDPOINT_URL": endpoint}
        finally:
            weed.kill()
