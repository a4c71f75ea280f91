"""Records what timm's ResNet-18 and torchvision's Mask R-CNN give in PyTorch.

PYTHONPATH=.:tests/helpers python tests/golden/models/generate.py
"""

import pathlib

import detection_cases as cases
import numpy as np
import support
import timm
import torch
from PIL import Image

from benchmarks import detection
from docs.examples import mask_rcnn, mask_rcnn_weights, resnet

_SHAPE = (1, 3, 64, 64)


def _resnet():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with torch.no_grad():
        logits = model(torch.from_numpy(support.random(_SHAPE))).numpy()
    config = timm.data.resolve_model_data_config(model)
    picture = timm.data.create_transform(**config)(Image.fromarray(resnet.read_pixels(None)))
    return {"shape": _SHAPE, "logits": logits, "picture": picture[cases.EVERY_NINTH_PIXEL]}


def _mask_rcnn():
    settings = mask_rcnn.Settings(**cases.MASK_RCNN_SETTINGS)
    model = detection.torchvision_mask_rcnn(mask_rcnn_weights.seeded(), settings)
    found = detection.torchvision_detect(model, detection.portrait_jpeg())
    return found._replace(masks=found.masks[cases.EVERY_NINTH_PIXEL])._asdict()


if __name__ == "__main__":
    for name, arrays in (("resnet18", _resnet()), ("mask_rcnn", _mask_rcnn())):
        np.savez_compressed(pathlib.Path(__file__).with_name(f"{name}.npz"), **arrays)
