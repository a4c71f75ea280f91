"""Connects an operator to its native kernels, with its XLA form wherever they cannot run."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxkernels._src import autodiff, dispatch
from jaxkernels._src.autodiff import Arrays
from jaxkernels._src.native import choice, primitive
from jaxkernels._src.native.primitive import Shape

_Result = TypeVar("_Result")
Function = Callable[..., jax.Array]

_kernel_p = primitive.define("native_kernel")


def like(array: Any) -> Shape:
    return Shape(array.shape, array.dtype)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels in `module`. Each is a function of `spec`, the arguments and then the results."""

    name: str
    implementation: str | None
    module: ModuleType = dataclasses.field(compare=False, repr=False)
    spec: Hashable
    # Whether axis 0 of every argument and result is the batch.
    batched: bool = True
    # The places of arguments that have no batch axis even so.
    unbatched: tuple[int, ...] = ()
    # With up to this many elements in all its arrays, a call takes microseconds in any form.
    tiny_size: int = 1 << 12
    # Whether `forward` and `linear` leave XLA's form untraced until a program needs it. That halves
    # the first call at a new shape, which matters to operators that meet many.
    defers_xla: bool = False
    # Compared in place of `module`, since the cache of kernels on disk is keyed by plain data.
    module_name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "module_name", self.module.__name__)

    def on_cpu(
        self,
        native: Callable[..., _Result],
        portable: Callable[..., _Result],
        *arrays: jax.Array,
        refusal: str | None = None,
    ) -> _Result:
        """`native(*arrays)` on a CPU, unless `refusal` says why not, and `portable` elsewhere."""
        refusal = refusal or choice.array_refusal(*arrays)
        if choice.settle(self.name, self.implementation, refusal) == "xla":
            return portable(*arrays)
        return choice.on_cpu(self.implementation, *arrays, cpu=native, default=portable)

    def call(
        self, kernel: str, portable: Callable[..., Any], results: Sequence[Shape], *arrays: Any
    ) -> Arrays:
        """The results of one kernel, which equal those of `portable`. They have no derivative."""
        operation = _Call(self, kernel, tuple(results), portable)
        outputs: Arrays = _kernel_p.bind(*arrays, operation=operation, depth=0)
        return outputs

    def forward(
        self, portable: Function, result: Shape, *arrays: jax.Array, refusal: str | None = None
    ) -> jax.Array:
        """`portable(*arrays)`, by the kernel `forward`. Any derivatives are those of `portable`."""

        def by(kernels: Kernels, *arrays: jax.Array) -> jax.Array:
            def native(*arrays: jax.Array) -> jax.Array:
                return kernels.call("forward", portable, [result], *arrays)[0]

            is_float = jnp.issubdtype(result.dtype, jnp.floating)
            return (autodiff.differentiated_as(portable, native) if is_float else native)(*arrays)

        return self._choose(by, portable, *arrays, refusal=refusal)

    def _choose(
        self, by: Function, portable: Function, *arrays: jax.Array, refusal: str | None
    ) -> jax.Array:
        """`on_cpu`, for a function of some `Kernels` and the arrays."""
        refusal = refusal or choice.array_refusal(*arrays)
        is_open = choice.settle(self.name, self.implementation, refusal) != "xla"
        if self.defers_xla and is_open and not dispatch.any_empty(arrays):
            portable = functools.partial(by, dataclasses.replace(self, implementation="xla"))
        return self.on_cpu(functools.partial(by, self), portable, *arrays, refusal=refusal)

    def linear(
        self,
        portable: Function,
        result: Shape,
        x: jax.Array,
        *fixed: jax.Array,
        refusal: str | None = None,
    ) -> jax.Array:
        """`portable(x, *fixed)`, which is linear in `x`, by the kernel `forward`.

        The kernel `transposed` takes `fixed` and the cotangent to the gradient of `x`.
        """
        operand = like(x)

        def by(kernels: Kernels, x: jax.Array, *fixed: jax.Array) -> jax.Array:
            maps = kernels._linear_maps(portable, result, [operand])
            return autodiff.linear_map(*maps, *autodiff.varying_alike((fixed, [x])))[0]

        return self._choose(by, portable, x, *fixed, refusal=refusal)

    def sampler(
        self,
        portable: Function,
        result: Shape,
        images: Arrays,
        points: Arrays,
        *,
        refusal: str | None = None,
        has_point_gradients: bool = True,
    ) -> jax.Array:
        """`portable(*images, *points)`, which is linear in `images`, by the kernels of `linear`.

        The kernel `point_gradients` takes all arguments and the cotangent to the gradients of the
        points. All other derivatives are those of `portable`.
        """
        count = len(images)
        sample, transposed = self._linear_maps(portable, result, [*map(like, images)])

        def point_gradients_on_xla(*arrays: jax.Array) -> Any:
            *points, g = arrays[count:]
            return jax.vjp(functools.partial(portable, *arrays[:count]), *points)[1](g)

        def forward(*arrays: jax.Array) -> jax.Array:
            return autodiff.linear_map(sample, transposed, arrays[count:], arrays[:count])[0]

        def backward(g: jax.Array, *arrays: jax.Array) -> Arrays:
            of_points: Callable[..., Arrays] = point_gradients_on_xla
            if has_point_gradients:
                results = [*map(like, arrays[count:])]
                of_points = functools.partial(self.call, "point_gradients", of_points, results)
            return [*transposed(arrays[count:], [g]), *of_points(*arrays, g)]

        native = functools.partial(autodiff.with_gradient, forward, backward, twin=portable)
        return self.on_cpu(native, portable, *images, *points, refusal=refusal)

    def _linear_maps(
        self, portable: Function, result: Shape, operands: Sequence[Shape]
    ) -> tuple[autodiff.Map, autodiff.Map]:
        """The kernels `forward` and `transposed`, as `autodiff.linear_map` takes them."""

        def transpose_on_xla(*arrays: jax.Array) -> Any:
            *fixed, g = arrays
            zeros = [jnp.zeros_like(g, shape=self.with_batch(s, g).shape) for s in operands]
            return jax.vjp(lambda *xs: portable(*xs, *fixed), *zeros)[1](g)

        def forward(fixed: Arrays, xs: Arrays) -> Arrays:
            return self.call("forward", portable, [result], *xs, *fixed)

        def transposed(fixed: Arrays, cotangents: Arrays) -> Arrays:
            return self.call("transposed", transpose_on_xla, operands, *fixed, *cotangents)

        return forward, transposed

    def with_batch(self, shape: Shape, other: Any) -> Shape:
        """`shape`, with the batch of `other`, which vmap may have enlarged."""
        return Shape((other.shape[0], *shape.shape[1:]), shape.dtype) if self.batched else shape


@dataclasses.dataclass(frozen=True)
class _Call:
    """One of those kernels, as a `primitive.Operation`."""

    kernels: Kernels
    kernel: str
    shapes: tuple[Shape, ...]
    portable: Callable[..., Any] = dataclasses.field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.kernels.name

    @property
    def implementation(self) -> str | None:
        return self.kernels.implementation

    def has_batch(self, count: int) -> list[bool]:
        return [self.kernels.batched and i not in self.kernels.unbatched for i in range(count + 1)]

    def results(self, *arrays: Shape) -> Sequence[Shape]:
        return [self.kernels.with_batch(shape, arrays[0]) for shape in self.shapes]

    def is_tiny(self, *arrays: Shape) -> bool:
        return sum(array.size for array in arrays) <= self.kernels.tiny_size

    def on_xla(self, *arrays: jax.Array) -> Arrays:
        return jax.tree.leaves(self.portable(*arrays))

    def as_layer(self, *arrays: Shape) -> None:
        return None

    def write(self, *refs: Any) -> None:
        getattr(self.kernels.module, self.kernel)(self.kernels.spec, *refs)
