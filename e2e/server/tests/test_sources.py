"""Where models come from, and what is said when they do not."""

import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.fs
import pytest
from conftest import post

from support import models
from support.process import Server, run


class Hub(SimpleHTTPRequestHandler):
    """Serves a folder, to those with the token where a path has "private" in it."""

    def send_head(self):
        self.server.requests.append(f"{self.command} {self.path}")
        if "private" in self.path and self.headers["Authorization"] != "Bearer secret":
            return self.send_error(401)
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "site/team/private/resolve/v2")
    shutil.copytree(tiny, tmp_path / "site/open")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path / "site")) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def embedding_from(model, cache, **variables):
    with Server("--model", model, "--task", "embedding", "--cache", cache, **variables) as server:
        return post(server, "/v1/embeddings", {"input": "hello"})[1]["data"][0]["embedding"]


def failure(*arguments, **variables):
    done = run("serve", "--listen", "127.0.0.1:0", *arguments, RUST_LOG="warn", **variables)
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def test_a_hub_model_is_fetched_once_with_its_revision_and_token_and_then_works_offline(hub, tiny, tmp_path):
    uri, cache, reach = "hf://team/private@v2", tmp_path / "cache", {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
    assert "HF_TOKEN" in failure("--model", uri, "--cache", cache, **reach)
    expected = embedding_from(tiny, cache)
    assert embedding_from(uri, cache, HF_TOKEN="secret", **reach) == expected
    hub.requests.clear()
    assert embedding_from(uri, cache, GLEANER_MODEL_HF_TOKEN="secret\n", HF_TOKEN="other", **reach) == expected
    assert hub.requests and not [request for request in hub.requests if request.startswith("GET")]
    hub.shutdown()
    hub.socket.close()
    assert embedding_from(uri, cache, **reach) == expected


def test_the_real_hub(tmp_path):
    with Server(
        "--model",
        "hf://Xenova/all-MiniLM-L6-v2",
        "--file",
        "onnx/model_quantized.onnx",
        "--task",
        "embedding",
        "--cache",
        tmp_path,
    ) as server:
        assert len(post(server, "/v1/embeddings", {"input": "hello"})[1]["data"][0]["embedding"]) == 384


def test_a_url_of_a_folder_or_of_a_file(hub, tiny, tmp_path):
    expected = embedding_from(tiny, tmp_path)
    assert embedding_from(f"{hub.url}/open/", tmp_path) == expected
    assert embedding_from(f"{hub.url}/open/model.onnx?signature=abc", tmp_path / "second") == expected
    assert "abc" not in failure("--model", f"{hub.url}/missing?signature=abc", "--cache", tmp_path)


def test_a_model_on_s3(s3, tiny, tmp_path):
    client, variables = s3
    pyarrow.fs.copy_files(str(tiny), "data/models/tiny", destination_filesystem=client)
    assert embedding_from("s3://data/models/tiny", tmp_path, **variables) == embedding_from(tiny, tmp_path)


def test_a_corrupt_missing_or_unfit_model_is_one_clear_line(tiny, resnet, tmp_path):
    assert "there is no onnx/model.onnx or model.onnx in" in failure("--model", tmp_path / "nowhere")
    (tmp_path / "model.onnx").write_bytes((tiny / "model.onnx").read_bytes()[:5000])
    assert "model.onnx is not a model that ONNX Runtime can load" in failure("--model", tmp_path)
    shutil.copy(tiny / "model.onnx", tmp_path)
    assert "tokenizer.json" in failure("--model", tmp_path, "--task", "embedding")
    assert 'its input "pixel_values"' in failure("--model", resnet, "--task", "embedding")
    assert "cannot be used with --task reranking" in failure("--model", models.MINILM, "--task", "reranking")


def test_onnx_runtime_is_found_in_a_python_environment_or_the_way_to_get_it_is_told(tiny, tmp_path):
    assert "pip install onnxruntime" in failure("--model", tiny, ORT_DYLIB_PATH=str(tmp_path / "none.so"))
    assert len(embedding_from(tiny, tmp_path, ORT_DYLIB_PATH="", VIRTUAL_ENV=sys.prefix)) == 8
