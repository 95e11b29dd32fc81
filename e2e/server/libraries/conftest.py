"""Exports models with PyTorch, and asks the server for what their libraries compute."""

import base64
import json
import os
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

EXPORTS = Path(os.environ["GLEANER_CACHE"]) / "exports"
REVISIONS = {
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "714eb0fa89d2f80546fda750413ed43d93601a13",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}
TEXTS = [
    "The ferry leaves at noon.",
    "  Naïve CAFÉ, 猫 and 🐈 \n",
    "",
    "Is [SEP] or </s> special? Yes!",
    "one, two " * 300,
]

torch.set_num_threads(1)


class Graph(torch.nn.Module):
    def __init__(self, model, inputs, output):
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *values):
        return self.model(**dict(zip(self.inputs, values, strict=True)))[self.output]


def export(model, folder, inputs):
    """Writes the model's graph to onnx/model.onnx."""
    output = "logits" if "Classification" in type(model).__name__ else "last_hidden_state"
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    samples = {"input_ids": mask * 7, "attention_mask": mask, "token_type_ids": mask * 0}
    samples["pixel_values"] = torch.zeros(2, 3, 224, 224)
    axes = {name: {0: "rows"} if name == "pixel_values" else {0: "rows", 1: "tokens"} for name in inputs}
    (folder / "onnx").mkdir(exist_ok=True)
    torch.onnx.export(
        Graph(model, inputs, output).eval(),
        tuple(samples[name] for name in inputs),
        folder / "onnx/draft",
        input_names=inputs,
        output_names=[output],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    (folder / "onnx/draft").rename(folder / "onnx/model.onnx")


def exported(name, auto_class, inputs):
    """A folder with the model's files as its authors published them, and its graph. It is made once."""
    folder = EXPORTS / f"{name}@{REVISIONS[name]}"
    if not (folder / "onnx/model.onnx").exists():
        files = {
            "allow_patterns": ["*.json", "*.txt", "model.safetensors"],
            "ignore_patterns": ["*onnx*", "openvino/*"],
        }
        snapshot_download(name, revision=REVISIONS[name], local_dir=folder, **files)
        if "input_ids" in inputs and not (folder / "tokenizer.json").exists():
            transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
        export(auto_class.from_pretrained(folder, attn_implementation="eager"), folder, inputs)
    return folder


def edited(folder, copy, changes):
    """A copy of a model, with these changes to its JSON files."""
    shutil.copytree(folder, copy)
    for name, values in changes.items():
        path = copy / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))
    return copy


def infer(server, output, parameters=None, **inputs):
    def tensor(name, values):
        data = [base64.b64encode(value).decode() if isinstance(value, bytes) else value for value in values]
        return {"name": name, "datatype": "BYTES", "shape": [len(data)], "data": data}

    body = {"inputs": [tensor(*it) for it in inputs.items()], "outputs": [{"name": output}], "parameters": parameters}
    with urllib.request.urlopen(f"{server.url}/v2/models/m/infer", json.dumps(body).encode()) as response:
        [result] = json.load(response)["outputs"]
    return np.reshape(result["data"], result["shape"])
