"""Races the detection operators, Pillow's resize and a whole Mask R-CNN against their originals.

Usage: python -m benchmarks.detection [flags]
"""

import dataclasses
import functools
import io
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from absl import app, flags
from matplotlib import cbook
from PIL import Image
from torchvision import io as vision_io
from torchvision import ops
from torchvision.models import detection

import jaxkernels as jk
from benchmarks import report, timing
from docs.examples import mask_rcnn, mask_rcnn_weights, resnet
from jaxkernels.bench import _table

flags.DEFINE_string("only", "", "An expression to find in the names of the races to run.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS

_IMAGE = (800, 1088)
_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


@dataclasses.dataclass(frozen=True)
class _Race:
    """`ours` is jitted on `arrays`. A rival's results must be within `tolerance` of its results."""

    ours: Callable[..., Any]
    arrays: Sequence[Any]
    rivals: dict[str, Callable[[], Any]]
    tolerance: float = 0
    # From a rival's results and ours, to the rival's as arrays like ours. It is not timed.
    as_ours: Callable[[Any, Any], Any] = lambda theirs, _: np.asarray(theirs)
    # For a race that starts before the arrays exist.
    read_arrays: Callable[[], Sequence[Any]] | None = None
    # Our own calls that compute something else, to compare times with.
    baselines: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)


def _boxes(count: int) -> np.ndarray:
    """Inside the image, with sides from 16 to 600 pixels, so that every level gets some."""
    rng = np.random.default_rng(count)
    sides = np.exp(rng.uniform(np.log(24), np.log(400), (count, 1))) * rng.uniform(
        2 / 3, 1.5, (count, 2)
    )
    low = rng.uniform(0, _IMAGE[::-1] - sides)
    return np.hstack([low, low + sides]).astype(np.float32)


def _nms(count: int, implementation: str | None = None) -> _Race:
    arrays = _boxes(count), np.random.default_rng(0).permutation(count).astype(np.float32)
    options = {"iou_threshold": 0.5, "max_outputs": count, "implementation": implementation}
    return _Race(
        functools.partial(jk.nms, **options),
        arrays,
        {"torchvision": functools.partial(ops.nms, *map(torch.from_numpy, arrays), 0.5)},
        as_ours=lambda kept, _: np.pad(kept, (0, count - len(kept)), constant_values=-1),
    )


def _box_iou(count: int) -> _Race:
    arrays = np.split(_boxes(2 * count), 2)
    rival = functools.partial(ops.box_iou, *map(torch.from_numpy, arrays))
    return _Race(jk.box_iou, arrays, {"torchvision": rival}, tolerance=1e-6)


def _pyramid(count: int) -> _Race:
    rng, boxes, images = np.random.default_rng(0), _boxes(count), np.zeros(count, np.int32)
    shapes = [(1, *(int(extent * scale) for extent in _IMAGE), 256) for scale in _SCALES]
    features = [rng.random(shape, np.float32) for shape in shapes]
    options = {"size": (7, 7), "sampling_ratio": 2, "aligned": False}
    levels = {
        str(i): torch.from_numpy(np.moveaxis(x, -1, 1).copy()) for i, x in enumerate(features)
    }
    pool = ops.MultiScaleRoIAlign(list(levels), 7, 2)
    one_level = jax.jit(functools.partial(jk.roi_align, spatial_scale=_SCALES[0], **options))
    finest = jax.device_put((features[0], boxes, images))
    return _Race(
        functools.partial(jk.multiscale_roi_align, spatial_scales=_SCALES, **options),
        (features, boxes, images),
        {"torchvision": functools.partial(pool, levels, [torch.from_numpy(boxes)], [_IMAGE])},
        tolerance=1e-4,
        as_ours=lambda y, _: y.permute(0, 2, 3, 1).numpy(),
        baselines={"roi_align of the finest level": lambda: one_level(*finest).block_until_ready()},
    )


def _paste(count: int, side: int = 28) -> _Race:
    arrays = np.random.default_rng(0).random((count, side, side), np.float32), _boxes(count)
    masks, boxes = map(torch.from_numpy, arrays)
    rival = functools.partial(
        detection.roi_heads.paste_masks_in_image, masks[:, None], boxes, _IMAGE
    )
    ours = functools.partial(mask_rcnn.paste, size=_IMAGE)
    return _Race(ours, arrays, {"torchvision": rival}, 1e-4, lambda y, _: y[:, 0].numpy())


def _resize(before: tuple[int, int], after: tuple[int, int], resample: str, mode: str) -> _Race:
    image = Image.fromarray(resnet.read_pixels(None)).resize(before).convert(mode)
    rival = functools.partial(image.resize, after, Image.Resampling[resample.upper()])
    ours = functools.partial(jk.compat.pillow.resize, size=after, resample=resample)
    return _Race(ours, [np.atleast_3d(image)], {"Pillow": rival}, 0, lambda y, _: np.atleast_3d(y))


def torchvision_mask_rcnn(
    weights: mask_rcnn_weights.Weights, settings: mask_rcnn.Settings
) -> torch.nn.Module:
    """The model that docs/examples/mask_rcnn.py ports."""
    model = detection.MaskRCNN(
        detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        num_classes=len(weights["roi_heads.box_predictor.cls_score.bias"]),
        min_size=settings.min_size,
        max_size=settings.max_size,
        rpn_pre_nms_top_n_test=settings.proposals,
        rpn_post_nms_top_n_test=settings.proposals,
        box_detections_per_img=settings.detections,
        box_score_thresh=settings.score_threshold,
    )
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return model.eval()


def portrait_jpeg() -> bytes:
    return pathlib.Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()


@torch.inference_mode()
def torchvision_detect(model: torch.nn.Module, jpeg: bytes) -> mask_rcnn.Detections:
    pixels = vision_io.decode_image(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8))
    (found,) = model([pixels / 255])
    return mask_rcnn.Detections(**found | {"masks": found["masks"][:, 0]})


def _in_our_order(theirs: mask_rcnn.Detections, ours: mask_rcnn.Detections) -> mask_rcnn.Detections:
    """Pairs the objects by their boxes, since scores that differ only by rounding may swap."""
    distances = np.abs(np.asarray(ours.boxes)[:, None] - np.asarray(theirs.boxes)).max(axis=-1)
    return mask_rcnn.Detections(*(np.asarray(x)[distances.argmin(axis=1)] for x in theirs))


def _mask_rcnn() -> _Race:
    weights, settings, jpeg = mask_rcnn_weights.seeded(), mask_rcnn.Settings(), portrait_jpeg()
    model, rivals = mask_rcnn.MaskRCNN(weights, settings), {}
    for name, layout in (("first", torch.contiguous_format), ("last", torch.channels_last)):
        theirs = torchvision_mask_rcnn(weights, settings).to(memory_format=layout)
        rivals[f"torchvision, channels {name}"] = functools.partial(
            torchvision_detect, theirs, jpeg
        )

    def read_arrays() -> tuple[Any, ...]:
        return model, np.asarray(Image.open(io.BytesIO(jpeg)))

    ours = mask_rcnn.MaskRCNN.__call__
    return _Race(ours, read_arrays(), rivals, 1e-3, _in_our_order, read_arrays)


_RACES: dict[str, Callable[[], _Race]] = {
    "nms of 4,000 boxes": functools.partial(_nms, 4000),
    "nms of 4,000 boxes, XLA form": functools.partial(_nms, 4000, "xla"),
    "nms of 100,000 boxes": functools.partial(_nms, 100_000),
    "box_iou of 2,000 by 2,000": functools.partial(_box_iou, 2000),
    "multiscale_roi_align of 1,000 boxes": functools.partial(_pyramid, 1000),
    "paste_masks of 100 masks": functools.partial(_paste, 100),
    **{
        f"resize {mode} {a[0]}x{a[1]} to {b[0]}x{b[1]}, {name}": functools.partial(
            _resize, a, b, name, mode
        )
        for mode, a, b, names in [
            ("RGB", (500, 375), (341, 256), [member.name.lower() for member in Image.Resampling]),
            ("L", (500, 375), (341, 256), ("nearest", "bilinear")),
            ("RGBA", (500, 375), (341, 256), ("nearest", "bilinear")),
            ("RGB", (4000, 3000), (341, 256), ("bicubic",)),
            ("RGB", (640, 480), (1067, 800), ("bilinear",)),
        ]
        for name in names
    },
    "Mask R-CNN from a JPEG": _mask_rcnn,
}


def _largest_difference(ours: Any, theirs: Any) -> float:
    arrays = zip(*map(jax.tree.leaves, (ours, theirs)), strict=True)
    return float(np.max([np.abs(np.asarray(a, np.float32) - b).max() for a, b in arrays]))


def _race(row: report.Race) -> report.Race:
    race = _RACES[row["workload"]]()
    arrays, start = jax.device_put(race.arrays), time.perf_counter()
    program = jax.jit(race.ours).lower(*arrays).compile()
    compile_seconds = time.perf_counter() - start

    def ours() -> Any:
        return jax.block_until_ready(program(*race.read_arrays() if race.read_arrays else arrays))

    y = ours()
    difference = np.max(
        [_largest_difference(y, race.as_ours(r(), y)) for r in race.rivals.values()]
    )
    for baseline in race.baselines.values():
        baseline()
    ms = timing.fastest({report.OURS: ours, **race.rivals, **race.baselines})
    return {
        "ms": {entry: ms[entry] for entry in (report.OURS, *race.rivals)},
        "baseline_ms": {entry: ms[entry] for entry in race.baselines},
        "difference": float(difference),
        "agrees": bool(difference <= race.tolerance),
        "temp_mb": program.memory_analysis().temp_size_in_bytes / 1e6,
        "compile_s": compile_seconds,
    }


def _tables(races: Sequence[report.Race]) -> str:
    rows = [
        {"race": race["workload"], **report.cells(race)}
        | {"largest difference": f"{race['difference']:.1e}", "temp MB": f"{race['temp_mb']:.2f}"}
        for race in races
    ]
    notes = [
        f"{race['workload']} takes {race['ms'][report.OURS] / ms:.2f} times as long as {baseline}."
        for race in races
        for baseline, ms in race["baseline_ms"].items()
    ]
    return "\n\n".join([_table.markdown(rows), *notes])


def main(argv: Sequence[str]) -> None:
    timing.set_up(argv)
    plan = [{"workload": name} for name in timing.chosen(FLAGS.only, _RACES)]
    timing.run("benchmarks.detection", ("Pillow", "torch", "torchvision"), plan, _race, _tables)


if __name__ == "__main__":
    app.run(main)
