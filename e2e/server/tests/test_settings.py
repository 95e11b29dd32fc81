"""Every setting of a model is applied or refused, and is in its digest just where it changes the results."""

import hashlib
import json
import shutil

import numpy as np
import onnx
import pytest
import tritonclient.grpc
from conftest import post, tiny_text_model, write_json
from onnx import numpy_helper
from PIL import Image
from test_protocols import infer, strings
from test_sources import failure
from test_tasks import outputs_alone

from support import models, samples
from support.process import Server, run

LIBRARY, TOKENIZER, POOLING = "config_sentence_transformers.json", "tokenizer_config.json", "1_Pooling/config.json"
SENTENCE, PROCESSOR = "sentence_bert_config.json", "preprocessor_config.json"
PROMPTS = {"prompts": {"query": "find this: ", "document": ""}}
TEXT = "The Ferry leaves at noon, and returns by six"


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}", "path": f"{at}_{kind}"} for at, kind in enumerate(kinds)]


POOLED = {"modules.json": modules("Transformer", "Pooling")}


def model_with(folder, files, **options):
    tiny_text_model(folder, **options)
    for name, value in files.items():
        write_json(folder / name, value)
    return folder


def unit(vector):
    return vector / np.linalg.norm(vector)


def batch(model, tmp_path, *flags, task="embedding"):
    """The one result, and the model's digest."""
    (tmp_path / "in").mkdir(exist_ok=True)
    if task == "image-classification":
        (tmp_path / "in/a.png").write_bytes(samples.encoded(Image.new("RGB", (40, 30), (255, 51, 0)), "PNG"))
    else:
        write_json(tmp_path / "in/a.jsonl", {"text": TEXT, "query": "When"})
    shutil.rmtree(output := tmp_path / "out", ignore_errors=True)
    done = run("batch", "--model", model, "--task", task, "--input", tmp_path / "in", "--output", output, *flags)
    assert done.returncode == 0, done.stderr
    row = json.loads(next(output.glob("part-*")).read_text())
    return row.get("embedding", row.get("score")), json.loads((output / "_manifest.json").read_text())["modelSha256"]


def first_releases_digest(folder, *names):
    paths = [folder / name for name in names]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists())).hexdigest()


TEXT_FILES = ["model.onnx", "tokenizer.json", SENTENCE, TOKENIZER, "config.json"]


@pytest.mark.parametrize(
    ("files", "flags", "text", "pool", "is_changed"),
    [
        ({LIBRARY: PROMPTS, TOKENIZER: {"do_lower_case": True}}, ["--pooling", "mean"], TEXT, None, False),
        ({LIBRARY: PROMPTS | {"default_prompt_name": "query"}}, [], f"find this: {TEXT}", None, True),
        ({LIBRARY: PROMPTS | {"default_prompt_name": "query"}}, ["--prompt-name", "document"], TEXT, None, False),
        ({}, ["--prompt", "passage=a=b: ", "--prompt-name", "passage"], f"a=b: {TEXT}", None, True),
        ({}, ["--pooling", "cls"], TEXT, lambda tokens: unit(tokens[0]), True),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}}, [], TEXT, lambda tokens: unit(tokens[-1]), True),
        ({LIBRARY: {"truncate_dim": 3}}, [], TEXT, lambda tokens: unit(tokens.mean(0))[:3], True),
        (
            POOLED | {LIBRARY: PROMPTS, POOLING: {"include_prompt": False}},
            ["--prompt-name", "query"],
            f"find this: {TEXT}",
            lambda tokens: tokens[4:].mean(0),
            True,
        ),
        ({TOKENIZER: {"truncation_side": "left", "model_max_length": 8}}, [], "noon, and returns by six", None, True),
        ({TOKENIZER: {"model_max_length": 8.0}}, [], "the ferry leaves at noon,", None, True),
        ({TOKENIZER: {"do_lower_case": False}}, [], "[UNK] [UNK] leaves at noon, and returns by six", None, True),
        (
            {"config.json": {"model_type": "roberta", "max_position_embeddings": 10, "pad_token_id": 1}},
            [],
            "the ferry leaves at noon,",
            None,
            False,
        ),
    ],
)
def test_an_embedding_and_its_digest(tmp_path, files, flags, text, pool, is_changed):
    folder = model_with(tmp_path / "model", files)
    vector, digest = batch(folder, tmp_path, *flags)
    [tokens] = outputs_alone(folder, [text])
    np.testing.assert_allclose(vector, pool(tokens) if pool else unit(tokens.mean(0)), atol=1e-5)
    assert (digest != first_releases_digest(folder, *TEXT_FILES, "modules.json", POOLING)) == is_changed


@pytest.mark.parametrize(
    ("task", "files", "activation", "is_changed"),
    [
        ("reranking", {LIBRARY: {"activation_fn": "torch.nn.Sigmoid"}}, lambda it: 1 / (1 + np.exp(-it)), False),
        ("reranking", {"config.json": {"sbert_ce_default_activation_function": "torch.nn.Identity"}}, float, False),
        ("reranking", {LIBRARY: {"activation_fn": "torch.nn.modules.linear.Identity"}}, float, True),
        ("reranking", {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}}, np.tanh, True),
        ("text-classification", {"config.json": {"problem_type": "regression"}}, float, True),
    ],
)
def test_a_score_and_its_digest(tmp_path, task, files, activation, is_changed):
    folder = model_with(tmp_path / "model", files, labels=1)
    score, digest = batch(folder, tmp_path, task=task)
    [[logit]] = outputs_alone(folder, [("When", TEXT) if task == "reranking" else TEXT])
    assert score == pytest.approx(activation(logit), abs=1e-5)
    assert (digest != first_releases_digest(folder, *TEXT_FILES, "config.json")) == is_changed


@pytest.mark.parametrize(
    ("settings", "planes", "is_changed"),
    [
        ({"size": 8, "image_processor_type": "ViTImageProcessor"}, [1, -0.6, -1], False),
        (
            {"size": 8, "crop_pct": 0.8, "resample": 3, "feature_extractor_type": "ConvNextFeatureExtractor"},
            [1, -0.6, -1],
            False,
        ),
        ({"size": 8, "crop_size": 8, "image_processor_type": "MobileViTImageProcessor"}, [0, 0.2, 1], True),
        ({"size": 8, "image_processor_type": "EfficientNetImageProcessor"}, [2, -1.2, -2], True),
    ],
)
def test_an_images_channels_and_its_digest(tmp_path, settings, planes, is_changed):
    folder = models.save_pixel_sampler(tmp_path / "model", stride=64)
    write_json(folder / PROCESSOR, settings)
    score, digest = batch(folder, tmp_path, task="image-classification")
    assert score == pytest.approx(np.exp(max(planes)) / np.exp(planes).sum(), abs=1e-5)
    assert (digest != first_releases_digest(folder, "model.onnx", PROCESSOR)) == is_changed


@pytest.mark.parametrize(
    ("task", "files", "flags", "cause"),
    [
        ("embedding", POOLED, [], "no 1_Pooling/config.json; add that file, or set --pooling"),
        ("embedding", POOLED | {POOLING: {"pooling_mode": "cls"}}, ["--pooling", "max"], "--pooling differs from cls"),
        ("embedding", {"modules.json": modules("Transformer", "Pooling", "Dense")}, [], "a Dense layer"),
        ("embedding", {LIBRARY: {"model_type": "SparseEncoder"}}, [], "model_type"),
        ("embedding", {LIBRARY: {"default_prompt_name": "query"}}, [], "default_prompt_name"),
        ("embedding", {LIBRARY: PROMPTS}, ["--prompt-name", "passage"], 'it has ["document", "query"]'),
        ("embedding", {SENTENCE: {"modality_config": {"message": {}}}}, [], "a chat template"),
        ("embedding", {SENTENCE: {"processing_kwargs": {"text": {"max_length": 9}}}}, [], "processing_kwargs"),
        ("reranking", {LIBRARY: {"activation_fn": "torch.nn.ReLU"}}, [], "activation_fn"),
        ("reranking", {}, ["--pooling", "cls"], "--pooling does not apply"),
        ("image-classification", {PROCESSOR: {"image_processor_type": "DonutImageProcessor"}}, [], "Donut"),
        ("image-classification", {PROCESSOR: {"size": 8, "do_pad": True}}, [], "do_pad"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, task, files, flags, cause):
    model_with(tmp_path, files, labels=1 if task == "reranking" else None)
    if task == "image-classification":
        models.save_pixel_sampler(tmp_path, stride=64)
    assert cause in failure("--model", tmp_path, "--task", task, *flags)


@pytest.mark.parametrize("name", ["onnx/model.onnx", "onnx/"])
def test_the_settings_at_a_models_root_are_found_from_its_onnx_folder(tmp_path, name):
    root = model_with(tmp_path / "model", POOLED | {POOLING: {"pooling_mode": "max"}})
    (root / "onnx").symlink_to(tiny_text_model(tmp_path / "elsewhere"))
    assert batch(f"{root}/{name}", tmp_path) == batch(root, tmp_path)


def test_a_request_names_its_prompt_and_the_log_tells_the_pooling(tmp_path):
    folder = model_with(tmp_path, {LIBRARY: PROMPTS})
    prompted, plain = (unit(tokens.mean(0)) for tokens in outputs_alone(folder, [f"find this: {TEXT}", TEXT]))
    text = tritonclient.grpc.InferInput("text", [1], "BYTES").set_data_from_numpy(strings([TEXT]))
    with Server("--model", folder, "--task", "embedding", "--latency", "5m") as server:
        with tritonclient.grpc.InferenceServerClient(server.address) as client:
            result = client.infer("m", [text], parameters={"prompt_name": "query", "other": 1})
        np.testing.assert_allclose(result.as_numpy("embedding")[0], prompted, atol=1e-5)
        for name, expected in [("query", prompted), (None, plain)]:
            _, reply, _ = post(server, "/v1/embeddings", {"input": TEXT, "prompt_name": name})
            np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-5)
        status, reply, _ = post(server, "/v1/embeddings", {"input": TEXT, "prompt_name": "other"})
        assert status == 400 and 'no prompt named "other"' in reply["error"]["message"]
        assert 'pooling="mean" chosen_by="default' in server.log.read_text()


@pytest.mark.parametrize(
    ("config", "flags", "allowed"),
    [({}, [], [8]), ({}, ["--matryoshka"], [2, 4, 8]), ({"matryoshka_dimensions": [4]}, [], [4, 8])],
)
def test_dimensions_are_allowed_where_the_model_was_trained_for_them(tmp_path, config, flags, allowed):
    folder = model_with(tmp_path, {"config.json": config})
    with Server("--model", folder, "--task", "embedding", "--latency", "5m", *flags) as server:
        replies = {it: post(server, "/v1/embeddings", {"input": TEXT, "dimensions": it}) for it in (0, 2, 4, 8, 9)}
    assert [width for width, (status, _, _) in replies.items() if status != 400] == allowed
    for width in allowed:
        expected = unit(outputs_alone(folder, [TEXT])[0].mean(0)[:width])
        np.testing.assert_allclose(replies[width][1]["data"][0]["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "flags", "value"),
    [("embedding", ["--pooling", "max"], np.nan), ("embedding", [], 3e38), ("reranking", [], np.inf)],
)
def test_a_result_that_is_not_finite_is_an_error(tmp_path, task, flags, value):
    folder = tiny_text_model(tmp_path, labels=1 if task == "reranking" else None)
    graph = onnx.load(folder / "model.onnx")
    words = numpy_helper.to_array(graph.graph.initializer[0]).copy()
    words[json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["ferry"], 0] = value
    graph.graph.initializer[0].CopyFrom(numpy_helper.from_array(words, "words"))
    onnx.save(graph, folder / "model.onnx")
    with Server("--model", folder, "--task", task, "--latency", "5m", *flags) as server:
        route, texts = "/v1/rerank" if task == "reranking" else "/v1/embeddings", ["boat", "ferry"]
        status, reply, _ = post(server, route, {"input": texts, "query": "ship", "documents": texts})
        assert status == 400 and "item 1: the model's result is not a number" in reply["error"]["message"]
        infer(server, "grpc", {"text": strings(["boat"])} | ({"query": strings(["a"])} if task == "reranking" else {}))


def test_berts_pooler_is_not_taken_for_the_pooling_that_the_files_ask_for(tmp_path):
    folder = model_with(tmp_path, POOLED | {POOLING: {"pooling_mode": "mean"}}, labels=4)
    model = onnx.load(folder / "model.onnx")
    model.graph.node[-1].output[0] = model.graph.output[0].name = "pooler_output"
    onnx.save(model, folder / "model.onnx")
    assert "its output is pooler_output" in failure("--model", folder, "--task", "embedding")
