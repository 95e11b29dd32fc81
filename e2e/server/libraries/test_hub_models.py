"""Real models, with their files as published."""

import io

import cohere
import numpy as np
import openai
import pytest
from conftest import TEXTS, exported, infer
from langchain_openai import OpenAIEmbeddings
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_image
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    pipeline,
)

from support.process import Server

TOKENS = ["input_ids", "attention_mask"]
WITH_TYPES = [*TOKENS, "token_type_ids"]


def serve(folder, task, *flags):
    return Server("--model", folder, "--task", task, "--latency", "5m", *flags)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_embeddings(name):
    folder, texts = exported(name, AutoModel, WITH_TYPES), [*TEXTS, "Die Fähre legt ab. Паром уходит. 渡轮中午出发"]
    with serve(folder, "embedding") as server:
        vectors = infer(server, "embedding", text=texts)
    np.testing.assert_allclose(vectors, SentenceTransformer(str(folder)).encode(texts, batch_size=1), atol=1e-4)


def test_e5_with_the_prompts_of_its_model_card_and_through_langchain():
    folder = exported("intfloat/e5-small-v2", AutoModel, WITH_TYPES)
    model = SentenceTransformer(str(folder), prompts={"query": "query: ", "passage": "passage: "})
    prompts = ["--prompt", "query=query: ", "--prompt", "passage=passage: ", "--prompt-name", "passage"]
    with serve(folder, "embedding", *prompts) as server:
        queries = infer(server, "embedding", {"prompt_name": "query"}, text=TEXTS[:2])
        client = OpenAIEmbeddings(model="m", base_url=f"{server.url}/v1", api_key="-", check_embedding_ctx_length=False)
        passages = client.embed_documents(TEXTS)
        # LangChain's default would first download OpenAI's tokenizer, so its token IDs are made up here.
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.client.create(model="m", input=[[791, 52650]])
    np.testing.assert_allclose(queries, model.encode(TEXTS[:2], prompt_name="query"), atol=1e-4)
    np.testing.assert_allclose(passages, model.encode(TEXTS, prompt_name="passage", batch_size=1), atol=1e-4)


def test_roberta_up_to_its_last_position():
    folder = exported("FacebookAI/roberta-base", AutoModel, TOKENS)
    with serve(folder, "embedding") as server:
        vectors = infer(server, "embedding", text=TEXTS)
    expected = SentenceTransformer(str(folder)).encode(TEXTS, batch_size=1, normalize_embeddings=True)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


def test_a_cross_encoder_through_coheres_clients():
    folder = exported("cross-encoder/ms-marco-MiniLM-L6-v2", AutoModelForSequenceClassification, WITH_TYPES)
    query, model = "When does the boat go?", CrossEncoder(str(folder))
    expected = model.rank(query, TEXTS, batch_size=1)
    with serve(folder, "reranking") as server:
        first, second = (kind("unused", base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
        documents = [{"text": text, "title": "kept"} for text in TEXTS]
        old = first.rerank(model="m", query=query, documents=documents, return_documents=True).results
        new = second.rerank(model="m", query=query, documents=TEXTS).results
        [cut] = second.rerank(model="m", query=query, documents=TEXTS[:1], max_tokens_per_doc=2).results
    for results in (old, new):
        assert [result.index for result in results] == [it["corpus_id"] for it in expected]
        np.testing.assert_allclose([it.relevance_score for it in results], [it["score"] for it in expected], atol=1e-3)
    assert [(it.document.text, it.document.title) for it in old] == [(TEXTS[it.index], "kept") for it in old]
    assert cut.relevance_score == pytest.approx(model.predict((query, "The ferry")), abs=1e-3)


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    folder, texts = exported(name, AutoModelForSequenceClassification, TOKENS), [*TEXTS, "A dull, joyless film."]
    expected = pipeline("text-classification", str(folder))(texts, truncation=True)
    with serve(folder, "text-classification") as server:
        assert list(infer(server, "label", text=texts)) == [it["label"] for it in expected]
        np.testing.assert_allclose(infer(server, "score", text=texts), [it["score"] for it in expected], atol=1e-4)


def test_vit():
    folder = exported("google/vit-base-patch16-224", AutoModelForImageClassification, ["pixel_values"])
    image, encoded = Image.fromarray(load_sample_image("flower.jpg")), io.BytesIO()
    image.save(encoded, "PNG")
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    [expected] = pipeline("image-classification", str(folder), image_processor=processor)(image, top_k=1)
    with serve(folder, "image-classification") as server:
        assert infer(server, "label", image=[encoded.getvalue()]) == [expected["label"]]
        np.testing.assert_allclose(infer(server, "score", image=[encoded.getvalue()]), expected["score"], atol=1e-4)
