"""Real models in int8, against the same graphs in fp32, on inputs that they were not calibrated on."""

import io
from pydoc_data.topics import topics

import numpy as np
import pytest
from conftest import TEXTS, exported, infer
from PIL import Image
from sklearn.datasets import load_sample_images
from test_hub_models import TOKENS, WITH_TYPES, serve
from transformers import AutoModel, AutoModelForImageClassification, AutoModelForSequenceClassification

PASSAGES = [*TEXTS, "Паром уходит в полдень.", *(text[:300] for text in list(topics.values())[:16])]


def both(folder, task, output, **inputs):
    results = []
    for precision in ("fp32", "int8"):
        with serve(folder, task, "--precision", precision) as server:
            results.append(infer(server, output, **inputs))
    return results


@pytest.mark.parametrize(
    "name", ["intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_embeddings(name):
    exact, rounded = both(exported(name, AutoModel, WITH_TYPES), "embedding", "embedding", text=PASSAGES)
    cosines = (exact * rounded).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rounded, axis=1)
    assert 0.995 < cosines.mean() < 0.99999


def test_a_cross_encoder():
    folder = exported("cross-encoder/ms-marco-MiniLM-L6-v2", AutoModelForSequenceClassification, WITH_TYPES)
    exact, rounded = both(folder, "reranking", "score", query=["When does the boat go?"], text=PASSAGES)
    assert exact.argmax() == rounded.argmax() and np.corrcoef(exact, rounded)[0, 1] > 0.995


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    exact, rounded = both(
        exported(name, AutoModelForSequenceClassification, TOKENS), "text-classification", "scores", text=PASSAGES
    )
    assert 0 < np.abs(exact - rounded).mean() < 0.02


def test_vit():
    folder = exported("google/vit-base-patch16-224", AutoModelForImageClassification, ["pixel_values"])
    photographs = []
    for pixels in load_sample_images().images:
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
        photographs.append(encoded.getvalue())
    exact, rounded = both(folder, "image-classification", "scores", image=photographs)
    assert list(exact.argmax(1)) == list(rounded.argmax(1)) and np.abs(exact - rounded).max() < 0.05
