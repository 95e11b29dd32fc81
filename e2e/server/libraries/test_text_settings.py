"""Each setting of a text model, on tiny random ones that the libraries themselves save and load."""

import numpy as np
import pytest
import torch
import transformers
from conftest import REVISIONS, TEXTS, edited, export, infer
from sentence_transformers import CrossEncoder, SentenceTransformer
from test_hub_models import TOKENS, WITH_TYPES, serve

LIBRARY, TOKENIZER, POOLING = "config_sentence_transformers.json", "tokenizer_config.json", "1_Pooling/config.json"
PROMPT = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def tiny(folder, model_class, tokenizer_name, inputs, library=SentenceTransformer, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, revision=REVISIONS[tokenizer_name])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"vocab_size": len(tokenizer) + 1, "initializer_range": 0.5, "max_position_embeddings": 514}
    torch.manual_seed(1)
    model = model_class(model_class.config_class(**sizes, **settings, attn_implementation="eager"))
    model.save_pretrained(folder / "plain")
    tokenizer.save_pretrained(folder / "plain")
    library(str(folder / "plain")).save(str(folder / "model"), create_model_card=False)
    export(model, folder / "model", inputs)
    return folder / "model"


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    return {
        "bert": tiny(tmp_path_factory.mktemp("bert"), transformers.BertModel, MINILM, WITH_TYPES),
        "roberta": tiny(tmp_path_factory.mktemp("roberta"), transformers.RobertaModel, ROBERTA, TOKENS),
        "xlm": tiny(tmp_path_factory.mktemp("xlm"), transformers.XLMRobertaModel, MULTILINGUAL, TOKENS),
    }


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    model_class = transformers.BertForSequenceClassification
    return tiny(tmp_path_factory.mktemp("scorer"), model_class, MINILM, WITH_TYPES, CrossEncoder, num_labels=1)


NEW_TOKEN = {"content": "ferry leaves", "special": False, "normalized": True}
NEW_TOKEN |= {"lstrip": False, "rstrip": False, "single_word": False}
BARE_METASPACE = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("bert", {POOLING: {"pooling_mode": POOLINGS}, LIBRARY: PROMPT}),
        ("bert", {POOLING: {"pooling_mode": POOLINGS, "include_prompt": False}, LIBRARY: PROMPT}),
        ("bert", {LIBRARY: {"truncate_dim": 5}, "sentence_bert_config.json": {"max_seq_length": 6}}),
        ("bert", {TOKENIZER: {"truncation_side": "left", "model_max_length": 9}, LIBRARY: PROMPT}),
        ("bert", {TOKENIZER: {"do_lower_case": False, "tokenize_chinese_chars": False, "split_special_tokens": True}}),
        ("bert", {TOKENIZER: {"strip_accents": False, "added_tokens_decoder": {"30522": NEW_TOKEN}}}),
        ("roberta", {TOKENIZER: {"add_prefix_space": True}, "sentence_bert_config.json": {"do_lower_case": True}}),
        ("xlm", {TOKENIZER: {"tokenizer_class": "XLMRobertaTokenizer"}, "tokenizer.json": BARE_METASPACE}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(key for it in value.values() for key in it),
)
def test_embedding(embedders, tmp_path, model, changes):
    folder = edited(embedders[model], tmp_path / "model", changes)
    with serve(folder, "embedding") as server:
        vectors = infer(server, "embedding", text=TEXTS)
    np.testing.assert_allclose(vectors, SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {LIBRARY: {"activation_fn": "torch.nn.modules.linear.Identity"} | PROMPT},
        {LIBRARY: {"activation_fn": "torch.nn.modules.activation.Tanh"}, TOKENIZER: {"model_max_length": 12}},
        {TOKENIZER: {"model_input_names": TOKENS}},
    ],
)
def test_reranking(scorer, tmp_path, changes):
    folder, pairs = edited(scorer, tmp_path / "model", changes), list(zip(TEXTS, reversed(TEXTS), strict=True))
    with serve(folder, "reranking") as server:
        scores = infer(server, "score", query=TEXTS, text=TEXTS[::-1])
    np.testing.assert_allclose(scores, CrossEncoder(str(folder)).predict(pairs), atol=1e-4)


@pytest.mark.parametrize("problem", [None, "regression", "multi_label_classification"])
def test_classification(scorer, tmp_path, problem):
    folder = edited(scorer, tmp_path / "model", {"config.json": {"problem_type": problem}})
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS, truncation=True)
    with serve(folder, "text-classification") as server:
        np.testing.assert_allclose(infer(server, "score", text=TEXTS), [it["score"] for it in expected], atol=1e-4)
