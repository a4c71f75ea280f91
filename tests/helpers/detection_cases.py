"""Seeded inputs. tests/golden/detection holds what torchvision, PyTorch and Pillow make of them."""

import functools
import pathlib
import zlib

import numpy as np
import support

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/detection/outputs.npz"


@functools.cache
def golden(name):
    with np.load(GOLDEN) as file:
        return file[name]


def boxes(count, *, seed=0, extent=60, whole=False):
    """Crowded boxes, among which some are copies, empty, or inverted along one axis or both."""
    rng = np.random.default_rng([seed, count])
    low = rng.uniform(-0.1 * extent, extent, (count, 2))
    corners = np.hstack([low, low + rng.uniform(0, 0.4 * extent, (count, 2))])
    kind = rng.integers(20, size=count)
    for number, order in enumerate([(0, 1, 0, 3), (0, 1, 0, 1), (2, 1, 0, 3), (2, 3, 0, 1)]):
        corners[kind == number] = corners[kind == number][:, order]
    corners[kind == 4] = np.roll(corners, 1, axis=0)[kind == 4]
    return (corners.round() if whole else corners).astype(np.float32)


NMS_BOXES = 700
# Whole boxes overlap by exactly such shares. 0.3 rounds up in float32, and 0.7 down.
NMS_THRESHOLDS = (0.0, 0.25, 0.3, 0.5, 0.7, 1.0)


def nms_inputs(count=NMS_BOXES):
    """Three images' boxes, scores and classes. The last two have many equal scores and overlaps."""
    rng = np.random.default_rng(count)
    corners = [boxes(count), boxes(count, seed=1, whole=True), boxes(count, extent=12, whole=True)]
    scores = rng.standard_normal((3, count))
    scores[1:] = scores[1:].round(1)
    return np.stack(corners), scores.astype(np.float32), rng.integers(-1, 3, (3, count), np.int32)


IOU_BOXES = (
    boxes(40, extent=12, whole=True),
    np.vstack([boxes(20), boxes(20, extent=12, whole=True)]),
)

PASTE_SIZE = (23, 31)
PASTE_INPUTS = support.random((24, 5, 5)), boxes(24, seed=3, extent=25)

PYRAMID_IMAGE = (320, 448)
PYRAMID_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
PYRAMID_RATIOS = (2, None)


def pyramid_inputs():
    """The features, and boxes on every level, some with just the area at which the next begins."""
    features = [support.random((2, int(320 * s), int(448 * s), 3)) for s in PYRAMID_SCALES]
    sides = np.float32([111.99, 112, 223.99, 224, 447.99, 448, 900])
    squares = np.float32([0, 0, 1, 1]) * sides[:, None]
    corners = np.vstack([boxes(33, extent=400), 2 * boxes(20, extent=200), squares])
    return features, corners, np.repeat(np.int32([0, 1]), 30)


ROTATED_SHAPE, ROTATION = (1, 16, 22, 3), 25
# Two frames' features, and matches of which some lie outside.
RAFT_INPUTS = *support.random((2, 2, 5, 7, 3)), 3 + 2 * support.random((2, 5, 7, 2))


# Fewer objects than `detections` pass this threshold, which leaves rows of padding.
MASK_RCNN_SETTINGS = {"min_size": 200, "proposals": 60, "detections": 32, "score_threshold": 0.3}
EVERY_NINTH_PIXEL = np.s_[..., ::9, ::9]


def checksum(image):
    return zlib.crc32(np.ascontiguousarray(image).tobytes())


def picture(shape):
    """Noise with black and white patches, next to which a filter overshoots."""
    noise = support.random(shape, "uint8")
    return np.select([noise < 50, noise > 205], [np.uint8(0), np.uint8(255)], noise)


PILLOW_FILTERS = (
    "nearest",
    "lanczos",
    "bilinear",
    "bicubic",
    "box",
    "hamming",
    "mks2013",
    "mks2021",
)
# `(height, width, channels)` and Pillow's `(width, height)`.
PILLOW_SIZES = [
    ((45, 70, 3), (23, 31)),  # Across first.
    ((90, 37, 1), (30, 21)),  # Down first.
    ((7, 6, 4), (19, 35)),  # With alpha.
    ((20, 14, 2), (14, 9)),
    ((3, 150, 3), (2, 3)),
    ((5, 1, 1), (1, 1)),
    ((1, 1, 1), (3, 2)),
    ((14, 26, 3), (23, 23)),  # Centres lie between pixels.
    ((600, 512, 3), (235, 275)),
]

# Every grey level under every alpha. Doubling it with the box filter keeps each pair.
ALPHA_PAIRS = np.indices((256, 256), np.uint8).transpose(1, 2, 0), (512, 256), 4

TORCH_MODES = [
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic"},
    {"mode": "bicubic", "align_corners": True},
    {"mode": "bicubic", "antialias": True},
    {"mode": "lanczos", "antialias": True},
]
TORCH_SIZES = [
    ((2, 3, 45, 70), {"size": (31, 23)}),
    ((1, 5, 9, 8), {"scale_factor": (2.3, 1.7)}),
    ((1, 1, 40, 6), {"size": (7, 6)}),
]
