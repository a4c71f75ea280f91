"""Notes what a function can reach in Python, to tell later what has changed. It alters nothing.

It follows containers, closures, and the globals and attributes that the user's code names. So a
server's request counter is not watched merely because the model is a method of that server.
"""

import collections
import contextlib
import dis
import enum
import functools
import hashlib
import random
import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MISSING: Any = type("Missing", (), {})()
_SCALARS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)
_ARRAYS = (jax.Array, np.ndarray, jax.Ref)
# These change whenever they are read, in ways that cannot be seen from outside.
_STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
# The code of these is not followed, so it may read any attribute of their objects.
_FRAMEWORKS = {"jax", "jaxlib", "flax", "equinox", "haiku", "keras"}
_READS_ANY_ATTRIBUTE = {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"}
# Methods that Python or a framework calls, so that no code of the user's names them.
_CALLED_UNNAMED = {"call", "setup"}
_NOT_CALLED = {"__init__", "__post_init__", "__repr__", "__dict__", "__annotations__"}
# `compile` and `fit` change these attributes of a Keras model, and its `call` reads none of them.
_OF_KERAS_TRAINING = ("optimizer", "loss", "history", "compiled", "stop_", "steps_per_", "make_")
_OF_KERAS_STEPS = ("_function", "_step")


class Change(NamedTuple):
    """`owner` held `old` under `key`, and holds `new`. The code knows the place as `name`."""

    owner: Any
    key: Hashable
    name: str
    old: Any
    new: Any


class _Name(str):
    """The key of an attribute or a variable, as opposed to that of an item."""


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def digest(array: Any) -> Hashable:
    """Equal for arrays with the same contents."""
    if isinstance(array, jax.Ref):
        with jax.core.eval_context():
            array = array[...]
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _is_array(value: Any) -> bool:
    """Those of other libraries count too, as the tensors of a model that is being ported."""
    return isinstance(value, _ARRAYS) or hasattr(type(value), "__dlpack__")


def _contents(array: Any) -> str:
    if isinstance(array, jax.Array):
        return "deleted" if not isinstance(array, jax.core.Tracer) and array.is_deleted() else ""
    try:
        return "" if _is_read_only(array) else repr(digest(array))
    except (RuntimeError, TypeError):
        # NumPy cannot read a tensor that requires a gradient, but PyTorch counts its changes.
        return repr(getattr(array, "_version", None))


def _is_read_only(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return False
    return not isinstance(array.base, np.ndarray) or _is_read_only(array.base)


@functools.lru_cache(maxsize=4096)
def _loads(code: types.CodeType) -> tuple[tuple[str, bool], ...]:
    """Each read of a name that is not local to `code`, and whether that name is a global."""
    kinds = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_DEREF"
    own = [
        (i.argval, i.opname == kinds[0]) for i in dis.get_instructions(code) if i.opname in kinds
    ]
    inner = (_loads(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return (*own, *(load for loads in inner for load in loads))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _defined_in(value: Any, *modules: str) -> bool:
    """Whether the class of `value`, or one of its bases, comes from one of `modules`."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{kind.__module__}.".startswith(prefixes) for kind in type(value).__mro__)


def _attributes(value: Any) -> dict[str, Any]:
    """Read without running any code of `value`."""
    found = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


class Watch:
    """What can be reached from `root` now.

    Code is followed in the user's own files, and in the installed package `home`.
    """

    def __init__(self, root: Any, home: str = "", *, every_attribute: bool = False) -> None:
        self._home = "" if _package(home) in {*_FRAMEWORKS, "functools"} else _package(home)
        self._codes: set[types.CodeType] = set()
        # How often the code that was reached reads each name.
        self.reads = collections.Counter(["getattr"] if every_attribute else [])
        known = -1
        # A method that is found may name attributes that were passed over.
        while known < len(self._codes):
            known = len(self._codes)
            self._walk(root)

    def _walk(self, root: Any) -> None:
        self._found: dict[int, tuple[Any, str, dict[Hashable, Any]]] = {}
        # The dictionaries in which Linen keeps its books, among the variables.
        self._of_linen: set[int] = set()
        pending = collections.deque([(root, "fun", False)])
        while pending:
            value, name, in_linen = pending.popleft()
            if is_scalar(value) or id(value) in self._found:
                continue
            parts = {} if _is_array(value) else self._parts(value)
            self._found[id(value)] = value, name, parts
            in_linen = in_linen and isinstance(value, dict | list | set)
            if in_linen := in_linen or _defined_in(value, "flax.linen", "flax.core"):
                self._of_linen.add(id(value))
            pending += ((part, _name(name, key), in_linen) for key, part in parts.items())

    def note_contents(self) -> "Watch":
        """Reads the arrays too, since NumPy's can be changed in place and JAX's deleted."""
        for value, _, parts in self._found.values():
            if _is_array(value):
                parts.update(self._parts(value))
        return self

    def _is_library(self, module: Any) -> bool:
        package, path = _package(module), getattr(sys.modules.get(module), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        is_known = package in sys.stdlib_module_names or package in {*_FRAMEWORKS, "jaxkernels"}
        return is_known or (is_installed and package != self._home)

    def _parts(self, value: Any) -> dict[Hashable, Any]:
        """What `value` holds directly."""
        if _is_array(value):
            return {0: _contents(value)}
        parts: dict[Hashable, Any] = {}
        if isinstance(value, dict | types.MappingProxyType):
            parts.update(dict.items(value) if isinstance(value, dict) else value)
        elif isinstance(value, list | tuple | collections.deque):
            parts.update(enumerate(value))
        elif isinstance(value, set | frozenset):
            parts.update(dict.fromkeys(value))
        if type(value) not in (dict, list, tuple):
            parts.update((_Name(name), part) for name, part in self._named(value).items())
        return parts

    def _named(self, value: Any) -> dict[str, Any]:
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            return {"__func__": getattr(value, "__func__", None), "__self__": value.__self__}
        if isinstance(value, functools.partial):
            return {"__func__": value.func, "__args__": value.args, "__kwargs__": value.keywords}
        if isinstance(value, property):
            return {"__func__": value.fget}
        if isinstance(value, staticmethod | classmethod):
            return {"__func__": value.__func__}
        if isinstance(value, functools.cached_property | functools.partialmethod):
            return {"__func__": value.func}
        if isinstance(value, types.ModuleType):
            own = {} if self._is_library(value.__name__) else dict(vars(value))
            return {name: part for name, part in own.items() if name in self.reads}
        if isinstance(value, type):
            own = {} if self._is_library(value.__module__) else dict(vars(value))
            used = {name: part for name, part in own.items() if self._is_used(name, part)}
            return used | {"__bases__": value.__bases__} if own else {}
        return {"__class__": type(value), **self._of_object(value)}

    def _is_used(self, name: str, member: Any) -> bool:
        is_special = name.startswith("__") and callable(member) and name not in _NOT_CALLED
        return is_special or name in _CALLED_UNNAMED or name in self.reads

    def _of_object(self, value: Any) -> dict[str, Any]:
        attributes, kind = _attributes(value), type(value)
        if _defined_in(value, "keras"):
            return {
                name: part
                for name, part in attributes.items()
                if (not name.startswith("_") or name == "_layers" or name in self.reads)
                and not (name.startswith(_OF_KERAS_TRAINING) or name.endswith(_OF_KERAS_STEPS))
            }
        if self._is_library(kind.__module__) and not kind.__name__.endswith("Namespace"):
            reads_any = hasattr(kind, "__getitem__") or hasattr(kind, "__getattr__")
        else:
            reads_any = not _READS_ANY_ATTRIBUTE.isdisjoint(self.reads)
        if reads_any or _defined_in(value, *_FRAMEWORKS):
            return attributes
        return {n: part for n, part in attributes.items() if n in self.reads or n == "__wrapped__"}

    def _of_function(self, function: types.FunctionType) -> dict[str, Any]:
        code, scope = function.__code__, function.__globals__
        parts = {}
        if not self._is_library(scope.get("__name__")):
            if code not in self._codes:
                self._codes.add(code)
                self.reads.update(name for name, _ in _loads(code))
            parts = {n: scope[n] for n, is_global in _loads(code) if is_global and n in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts[name] = cell.cell_contents
        own = {n: v for n, v in vars(function).items() if n in self.reads or n == "__wrapped__"}
        defaults = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        return own | parts | defaults

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._found

    def __iter__(self) -> Iterator[Any]:
        return (value for value, _, _ in self._found.values())

    def has_arrays(self) -> bool:
        return any(map(_is_array_like, self))

    def has_streams(self) -> bool:
        return any(isinstance(value, _STREAMS) for value in self)

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for roots that hold equal values."""
        return tuple(
            (key, type(part), part if is_scalar(part) or _is_code(part) else None)
            for _, _, parts in self._found.values()
            for key, part in parts.items()
        )

    def changes(self) -> Iterator[Change]:
        for owner, name, before in self._found.values():
            now = self._parts(owner)
            for key in before | now:
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if old is not new and not _are_equal_scalars(old, new):
                    yield Change(owner, key, _name(name, key), old, new)

    def is_bookkeeping(self, change: Change) -> bool:
        """Whether merely calling a model makes such a change, which then says nothing."""
        owner, key, _, old, _ = change
        if id(owner) in self._of_linen:
            holder = isinstance(old, Mapping) and Watch(old).has_arrays()
            return not (holder or isinstance(old, _ARRAYS))
        if old is not MISSING or not isinstance(key, _Name):
            return False
        is_cached = isinstance(getattr(type(owner), key, None), functools.cached_property)
        return is_cached or _defined_in(owner, "jax", "jaxlib", "keras")


def _name(of_owner: str, key: Hashable) -> str:
    return str(key) if isinstance(key, _Name) and not key.startswith("__") else of_owner


def _is_array_like(value: Any) -> bool:
    """PyTorch's tensors and Pillow's images count too."""
    protocols = "__jax_array__", "__array__", "__array_interface__"
    return isinstance(value, _ARRAYS) or any(hasattr(type(value), name) for name in protocols)


def _is_code(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)


def _are_equal_scalars(old: Any, new: Any) -> bool:
    return is_scalar(old) and type(old) is type(new) and bool(old == new)
