"""The real models, which scripts/fetch-models downloads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

MODELS = Path(os.environ["MODELS"])
MINILM = MODELS / "Xenova/all-MiniLM-L6-v2"


def save(graph: onnx.GraphProto, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    return folder


def save_pixel_sampler(folder: Path, stride: int) -> Path:
    """An image classifier whose logits are its input values, one in every `stride`."""
    bounds = {"start": 0, "end": 1 << 30, "axis": 1, "stride": stride}
    nodes = [
        helper.make_node("Flatten", ["pixel_values"], ["flat"]),
        helper.make_node("Slice", ["flat", *bounds], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, "height", "width"])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "values"])]
    initializers = [numpy_helper.from_array(np.array([value]), name) for name, value in bounds.items()]
    return save(helper.make_graph(nodes, "sampler", inputs, outputs, initializers), folder)


def export_resnet(folder: Path) -> Path:
    """microsoft/resnet-50 as ONNX, built from its weights, which spares installing PyTorch."""
    source = MODELS / "microsoft/resnet-50"
    weights = {name: value for name, value in load_file(source / "model.safetensors").items() if value.ndim}
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"n{len(nodes)}"], None, None, None, None, **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, name: str, stride: int = 1) -> str:
        padding = weights[f"{name}.convolution.weight"].shape[-1] // 2
        x = add("Conv", x, f"{name}.convolution.weight", strides=[stride] * 2, pads=[padding] * 4)
        statistics = (f"{name}.normalization.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", x, *statistics)

    x = add("Relu", convolve("pixel_values", "resnet.embedder.embedder", stride=2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(json.loads((source / "config.json").read_text())["depths"]):
        for block in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage > 0 and block == 0 else 1
            y = add("Relu", convolve(x, f"{name}.layer.0"))
            y = convolve(add("Relu", convolve(y, f"{name}.layer.1", stride)), f"{name}.layer.2")
            x = add("Relu", add("Add", y, convolve(x, f"{name}.shortcut", stride) if block == 0 else x))
    features = add("Flatten", add("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "classifier.1.weight", "classifier.1.bias"], ["logits"], transB=1))

    inputs = [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, 224, 224])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])]
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    save(helper.make_graph(nodes, "resnet-50", inputs, outputs, initializers), folder)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(source / name, folder)
    return folder
