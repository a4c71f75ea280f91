"""Measures the table of docs/preprocessing.md, and records the other libraries' results.

PYTHONPATH=.:tests/helpers python tests/golden/detection/generate_preprocessing.py
"""

import cv2
import detection_cases
import jax
import numpy as np
import preprocessing_table as table
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from docs.examples import resnet

_SIZES = ((224, 224), (300, 256), (800, 682))


def _theirs(row, x, size):
    arrays = {"image": Image.fromarray(x), "tensor": torch.tensor(x).permute(2, 0, 1)}
    libraries = {"cv2": cv2, "jax": jax, "Image": Image, "T": functional}
    return table.evaluate(row.theirs, x, size, **libraries, **arrays)


def _difference(row, x, size):
    return table.largest_difference(table.evaluate(row.ours, x, size), _theirs(row, x, size))


if __name__ == "__main__":
    np.savez_compressed(table.GOLDEN, **{r.theirs: _theirs(r, *table.SMALL) for r in table.rows()})
    portrait = resnet.read_pixels(None)
    pictures = portrait, detection_cases.picture(portrait.shape)
    for row in table.rows():
        found = [_difference(row, x, size) for x in pictures for size in _SIZES]
        print(f"{max(found):8.2g}  {row.theirs}")
