"""Each task, with the model's own settings."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import post, tiny_text_model, write_json
from PIL import Image
from test_protocols import PROTOCOLS, infer, strings

from support import reference, samples
from support.process import Server, run

TEXTS = samples.paragraphs()[:20]


def outputs_alone(folder, inputs, max_length=512):
    session, tokenizer = reference.session(folder / "model.onnx"), reference.tokenizer(folder, max_length)
    return [session.run(None, reference.token_inputs([encoding]))[0][0] for encoding in tokenizer.encode_batch(inputs)]


def test_an_embedding_follows_the_models_pooling_normalisation_and_length(tmp_path):
    tiny_text_model(tmp_path)
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": "pool"} for kind in ("Transformer", "Pooling")]
    write_json(tmp_path / "modules.json", modules)
    write_json(tmp_path / "pool/config.json", {"pooling_mode_max_tokens": True})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 12})
    with Server("--model", tmp_path, "--task", "embedding") as server:
        vectors = infer(server, "binary", {"text": strings(TEXTS)}).as_numpy("embedding")
    np.testing.assert_allclose(
        vectors, [tokens.max(axis=0) for tokens in outputs_alone(tmp_path, TEXTS, 12)], atol=1e-4
    )


def test_text_classification(tmp_path):
    write_json(tiny_text_model(tmp_path, labels=3) / "config.json", {"id2label": {"0": "no", "1": "maybe", "2": "yes"}})
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 512})
    with Server("--model", tmp_path, "--task", "text-classification") as server:
        result = infer(server, "grpc", {"text": strings(TEXTS)})
    expected = reference.softmax(np.array(outputs_alone(tmp_path, TEXTS)))
    np.testing.assert_allclose(result.as_numpy("scores"), expected, atol=1e-4)
    np.testing.assert_allclose(result.as_numpy("score"), expected.max(axis=1), atol=1e-4)
    assert list(result.as_numpy("label")) == [[b"no", b"maybe", b"yes"][index] for index in expected.argmax(axis=1)]


def test_reranking(tmp_path):
    write_json(tiny_text_model(tmp_path, labels=1) / "tokenizer_config.json", {"model_max_length": 512})
    expected = 1 / (
        1 + np.exp(-np.concatenate(outputs_alone(tmp_path, [("what is a class?", text) for text in TEXTS])))
    )
    with Server("--model", tmp_path, "--task", "reranking") as server:
        scores = infer(server, "json", {"query": strings(["what is a class?"]), "text": strings(TEXTS)}, ["score"])
        _, reply, _ = post(server, "/v1/rerank", {"query": "what is a class?", "documents": TEXTS, "top_n": 3})
    np.testing.assert_allclose(scores.as_numpy("score"), expected, atol=1e-4)
    np.testing.assert_allclose([it["relevance_score"] for it in reply["results"]], sorted(expected)[:-4:-1], atol=1e-4)


def test_coheres_forms_of_reranking_are_honoured_or_refused(tmp_path):
    def rerank(route="/v1/rerank", **fields):
        reply = post(server, route, {"query": "ship"} | fields)[1]
        return reply.get("results") or reply["error"]["message"]

    with Server("--model", tiny_text_model(tmp_path, labels=1), "--task", "reranking", "--latency", "5m") as server:
        [plain] = rerank(documents=["a boat"])
        assert rerank("/v2/rerank", documents=["a boat at sea"], max_tokens_per_doc=2) == [plain]
        assert rerank(documents=["a boat"], return_documents=True) == [plain | {"document": {"text": "a boat"}}]
        document = {"text": "a boat", "id": 2**70}
        assert rerank(documents=[document], return_documents=True) == [plain | {"document": document}]
        assert "field named text" in rerank(documents=[{"title": "a boat"}])
        assert "rank_fields" in rerank(documents=[document], rank_fields=["title", "text"])
        assert "max_chunks_per_doc" in rerank(documents=[document], max_chunks_per_doc=2)


def test_an_item_that_fails_in_the_model_does_not_harm_its_batch_mates(tmp_path):
    """ "zebra" is past the end of this model's vocabulary."""
    folder = tiny_text_model(tmp_path, vocabulary=5000)
    with Server("--model", folder, "--task", "embedding", "--latency", "5m") as server, ThreadPoolExecutor(8) as pool:
        words = ["zebra" if index % 5 == 0 else "house" for index in range(40)]
        replies = list(pool.map(lambda word: post(server, "/v1/embeddings", {"input": [word] * 300})[0], words))
    assert [status == 200 for status in replies] == [word == "house" for word in words]


@pytest.fixture(scope="module")
def classifier(resnet):
    with Server("--model", resnet, "--task", "image-classification", "--latency", "5m") as server:
        yield server


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_resnet_knows_a_cat_and_a_coffee(classifier, resnet, protocol):
    images = [
        samples.encoded(samples.photograph("chelsea.png"), "PNG"),
        samples.encoded(samples.photograph("coffee.png"), "JPEG"),
    ]
    sent = [base64.b64encode(image) for image in images] if protocol == "json" else images
    result = infer(classifier, protocol, {"image": strings(sent)})
    cat, coffee = result.as_numpy("label")
    assert b"cat" in cat and coffee in (b"espresso", b"cup")
    expected = reference.classify_images(reference.session(resnet / "model.onnx"), images)
    np.testing.assert_allclose(result.as_numpy("scores")[0], expected[0], atol=1e-4)
    # JPEG decoders are allowed to round differently.
    np.testing.assert_allclose(result.as_numpy("scores")[1], expected[1], atol=0.05)


@pytest.mark.parametrize("size", [(256, 300), (97, 61), (1203, 1600)])
def test_an_image_of_any_size_matches_python_and_is_turned_upright(classifier, resnet, size):
    upright = samples.photograph("astronaut.png").resize(size)
    orientation = Image.Exif()
    orientation[0x0112] = 6
    images = [
        samples.encoded(upright, "PNG"),
        samples.encoded(upright.rotate(90, expand=True), "PNG", exif=orientation),
    ]
    expected = reference.classify_images(reference.session(resnet / "model.onnx"), images[:1] * 2)
    np.testing.assert_allclose(
        infer(classifier, "binary", {"image": strings(images)}).as_numpy("scores"), expected, atol=1e-4
    )


def test_a_folder_of_images_and_its_bad_files(resnet, tmp_path):
    cat = samples.photograph("chelsea.png")
    files = {f"good/{index}.JPG": image for index, image in enumerate(samples.jpegs(20))} | {
        "cat.png": samples.encoded(cat.convert("RGBA"), "PNG"),
        "cut.jpg": samples.encoded(cat, "JPEG")[:9000],
        "cut.png": samples.encoded(cat, "PNG")[:9000],
        "huge.png": samples.encoded(Image.new("1", (8000, 8000)), "PNG"),
        "text.jpg": b"not an image",
        "notes.txt": b"ignored",
    }
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    folders = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    done = run("batch", "--model", resnet, "--task", "image-classification", *folders, "--max-rejected", "20%")
    assert done.returncode == 0, done.stderr

    def read(pattern):
        return [json.loads(line) for path in (tmp_path / "out").glob(pattern) for line in path.read_text().splitlines()]

    rows = {row["path"]: row for row in read("part-*")}
    assert len(rows) == 21 and "cat" in rows["cat.png"]["label"] and 0 < rows["cat.png"]["score"] <= 1
    reasons = [(row["file"].rsplit("/")[-1], row["reason"].split(":")[0]) for row in read("_rejected-*")]
    assert reasons == [
        ("cut.jpg", "the image is cut short"),
        ("cut.png", "the image is corrupt"),
        ("huge.png", "the image is 8000 x 8000, and the limit is 50000000 pixels"),
        ("text.jpg", "the image is not a JPEG or a PNG"),
    ]
