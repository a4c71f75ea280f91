"""Pasting, a task for each band of a mask's image.

The mask's rows are stretched to the image's width, and each row of the box mixes two of them.
Everything else is zero, and is cleared in the longest runs possible.
"""

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, when
from jaxkernels._src.native.ir import I32, POINTER
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, iota, minimum, where


def _locate(pixel: Value, low: Value, extent: Value, cells: int) -> tuple[Value, Value, Value]:
    """Whether the mask reaches `pixel`, its first bordered cell, and the second's weight."""
    position = (pixel.to_float() + 0.5 - low) / extent * float(cells) + 0.5
    inside = (position >= 0.0) & (position < cells + 1.0)
    position = where(inside, position, cells + 1.0)
    cell = position.floor()
    return inside, cell.to_int(), position - cell


def _mix(first: Value, second: Value, weight: Value) -> Value:
    return values.fma(second, weight, first * (1.0 - weight))


def _bordered(mask: Ref) -> Ref:
    """In float32, with one row and column of zeros before it and two after."""
    height, width = mask.shape
    result, lanes = kernel.private(height + 3, width + 3), min(kernel.target().lanes, width)
    copies.clear(result)
    for row in loop(height):
        for column in overlapping(width, lanes):
            result[row + 1, column + 1].store(mask[row, column].load(lanes))
    return result


def _stretch(mask: Ref, low: Value, extent: Value, strips: Ref, lanes: int) -> tuple[Value, Value]:
    """Fills the columns of `strips` that the mask reaches. Returns their range, maybe empty."""
    bordered, (rows, width) = _bordered(mask), strips.shape
    left, right = Variable(width), Variable(0)
    for start in overlapping(width, lanes):
        inside, cell, weight = _locate(iota(lanes) + index(start), low, extent, mask.shape[1])
        with when(inside.any()):
            left.value, right.value = minimum(left.value, start), index(start + lanes)
            for row in loop(rows):
                pair = bordered[row].gather(cell), bordered[row, 1].gather(cell)
                strips[row, start].store(_mix(*pair, weight))
    return left.value, right.value


def _clear(flat: Ref, start: Value, stop: Index) -> None:
    # For long runs the C library has stores that do not read the cache line first.
    size = (stop - start) * flat.dtype.itemsize
    values.call("memset", POINTER, flat[start].pointer, values.constant(I32, 0), size)


def _paste_band(mask: Ref, frame: Ref, image: Ref, top: Index, bottom: Index) -> None:
    x, y, box_width, box_height = (frame[i].load() for i in range(4))
    width, flat = image.shape[1], image.reshape(-1)
    lanes, strips = min(kernel.target().lanes, width), kernel.private(mask.shape[0] + 3, width)
    left, right = _stretch(mask, x, box_width, strips, lanes)
    written = Variable(top * width)
    for row in loop(top, bottom):
        inside, cell, weight = _locate(index(row), y, box_height, mask.shape[0])
        with when(inside & (left < right)):
            _clear(flat, written.value, row * width + left)
            for start in loop(left, right, lanes):
                column = minimum(start, right - lanes)
                pair = strips[cell:, column][0].load(lanes), strips[cell:, column][1].load(lanes)
                image[row, column].store(_mix(*pair, weight))
            written.value = row * width + right
    _clear(flat, written.value, bottom * width)


def forward(spec: None, masks: Ref, frames: Ref, images: Ref) -> None:
    count, height, width = images.shape
    # Every band stretches the mask again, so there are only as many as keep the threads busy.
    most = min(height * width // copies.TASK_ELEMENTS, height // masks.shape[1])
    bands = max(1, min(ceil_div(kernel.enough_tasks(), count), most))
    for task in kernel.parallel(count * bands):
        k, band = task // bands, task % bands
        rows = band * height // bands, (band + 1) * height // bands
        _paste_band(masks[k], frames[k], images[k], *rows)
