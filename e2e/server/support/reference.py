"""The same work in Python's ONNX Runtime: what the tests compare with, and the benchmark races."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Encoding, Tokenizer

Floats = NDArray[np.float32]
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def session(path: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def tokenizer(folder: Path, max_length: int = 512) -> Tokenizer:
    loaded = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded.no_padding()
    loaded.enable_truncation(max_length)
    return loaded


def token_inputs(encodings: Sequence[Encoding]) -> dict[str, NDArray[np.int64]]:
    ids, mask, types = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
    for row, encoding in enumerate(encodings):
        length = len(encoding)
        ids[row, :length], mask[row, :length], types[row, :length] = encoding.ids, 1, encoding.type_ids
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def embed(model: onnxruntime.InferenceSession, encodings: Sequence[Encoding]) -> Floats:
    """Mean pooling, normalised."""
    inputs = token_inputs(encodings)
    sums = (inputs["attention_mask"][:, None, :].astype(np.float32) @ model.run(None, inputs)[0])[:, 0]
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def resnet_pixels(content: bytes) -> Floats:
    """What microsoft/resnet-50's preprocessor_config.json asks for."""
    image = Image.open(io.BytesIO(content)).convert("RGB")
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    pixels = (np.asarray(image, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return pixels.astype(np.float32, copy=False).transpose(2, 0, 1)


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def classify_images(model: onnxruntime.InferenceSession, images: Sequence[bytes]) -> Floats:
    return softmax(model.run(None, {"pixel_values": np.stack([resnet_pixels(image) for image in images])})[0])
