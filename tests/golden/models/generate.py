"""Records the logits that timm's ResNet-18 gives in PyTorch, for a seeded input.

PYTHONPATH=tests python tests/golden/models/generate.py
"""

import pathlib

import numpy as np
import support
import timm
import torch

_SHAPE = (1, 3, 64, 64)

if __name__ == "__main__":
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with torch.no_grad():
        logits = model(torch.from_numpy(support.random(_SHAPE))).numpy()
    np.savez(pathlib.Path(__file__).with_name("resnet18.npz"), shape=_SHAPE, logits=logits)
