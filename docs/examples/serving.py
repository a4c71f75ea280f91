"""A small service that segments photos of any size. `python -m docs.examples.serving REQUESTS`."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import psutil
from jax import lax

import jaxkernels as jk

BUCKETS = (32, 64)
THREADS, PHOTOS, ROUND = 8, 64, 10_000


def weights():
    rng = np.random.default_rng(0)
    shapes = (3, 3, 3, 16), (3, 3, 16, 4)
    return [rng.standard_normal(shape, np.float32) / 5 for shape in shapes]


def network(weights, pixels):
    """A class for each pixel."""

    def conv(x, weight):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layout)

    x = pixels.astype(np.float32) / 127.5 - 1
    return conv(jax.nn.relu(conv(x, weights[0])), weights[1]).argmax(-1)


def padded(photo):
    """A batch of one, in the smallest bucket that holds the photo."""
    height, width, _ = photo.shape
    side = next((side for side in BUCKETS if side >= max(height, width)), None)
    if side is None:
        raise ValueError(f"a photo of {height}x{width} fits none of the buckets {BUCKETS}")
    return np.pad(photo, [(0, side - height), (0, side - width), (0, 0)])[None]


def answer(run, photo):
    height, width, _ = photo.shape
    return np.asarray(run(padded(photo)))[0, :height, :width]


def load_photo(number):
    """Stands for reading and decoding a file."""
    rng = np.random.default_rng(number)
    height, width = rng.integers(8, BUCKETS[-1], 2, endpoint=True)
    return rng.integers(256, size=(height, width, 3), dtype=np.uint8)


def main(requests):
    run = jk.prepare(network, weights())
    for side in BUCKETS:
        run(np.zeros((1, side, side, 3), np.uint8))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as loaders:
        photos = list(loaders.map(load_photo, range(PHOTOS)))
    expected = [answer(run, photo) for photo in photos]

    def is_right(request):
        return np.array_equal(answer(run, photos[request % PHOTOS]), expected[request % PHOTOS])

    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, requests, ROUND):
            last = min(first + ROUND, requests)
            assert all(pool.map(is_right, range(first, last)))
            print(f"{last} requests, {psutil.Process().memory_info().rss >> 20} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]))
