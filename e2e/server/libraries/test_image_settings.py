"""Each image processor, through a graph whose scores are a sample of its input."""

import io
import json

import numpy as np
import pytest
import timm.data
from conftest import infer
from PIL import Image
from test_hub_models import serve
from transformers import AutoImageProcessor

from support.models import save_pixel_sampler

STRIDE = 23
NOISE = np.random.default_rng(1).integers(0, 256, (151, 151, 3), np.uint8)
IMAGES = [Image.fromarray(NOISE[:height, :width]) for width, height in [(150, 101), (64, 151), (120, 120)]]
FAMILIES = ["Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2"]
FAMILIES += ["MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"]


def check(folder, config, preprocess):
    (save_pixel_sampler(folder, STRIDE) / "config.json").write_text(json.dumps(config | {"problem_type": "regression"}))
    encoded = [io.BytesIO() for _ in IMAGES]
    for image, file in zip(IMAGES, encoded, strict=True):
        image.save(file, "PNG")
    with serve(folder, "image-classification") as server:
        pixels = infer(server, "scores", image=[file.getvalue() for file in encoded])
    np.testing.assert_allclose(pixels, [np.ravel(preprocess(image))[::STRIDE] for image in IMAGES], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("ConvNext", {"size": 64, "crop_pct": 0.9}),
        ("DeiT", {"size": 75, "crop_size": 64, "resample": 1}),
        ("EfficientNet", {"size": [90, 100], "resample": 0, "rescale_offset": True, "image_std": [0.4, 0.5, 0.6]}),
        ("MobileViT", {"size": 70, "crop_size": 64, "do_flip_channel_order": False, "do_normalize": True}),
        ("PoolFormer", {"size": {"height": 64, "width": 48}, "crop_size": {"height": 64, "width": 48}}),
        ("Bit", {"do_resize": False, "crop_size": 111, "do_rescale": False, "do_normalize": False}),
    ],
    ids=str,
)
def test_transformers(tmp_path, family, settings):
    saved = settings | {"image_processor_type": f"{family}ImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved))
    processor = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    check(tmp_path, {}, lambda image: processor(image)["pixel_values"][0])


@pytest.mark.parametrize("settings", [{"crop_pct": 0.95}, {"crop_mode": "squash", "interpolation": "bilinear"}])
def test_timm(tmp_path, settings):
    saved = {"input_size": [3, 224, 224], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]} | settings
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=saved))
    check(tmp_path, {"pretrained_cfg": saved}, lambda image: transform(image).numpy())
