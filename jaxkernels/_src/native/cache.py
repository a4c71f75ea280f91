"""Remembers compiled kernels, in memory and in the folder of JAX's persistent cache.

An entry is a file of JSON, after a SHA-256 of its name and that JSON. It is written under another
name and then renamed, so processes need no lock.
"""

import contextlib
import dataclasses
import enum
import fractions
import functools
import hashlib
import json
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxkernels._src.native import compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])

_config: Any = jax.config  # Its options have no annotations.
_PACKAGE = pathlib.Path(__file__).parents[2]
_IMPORTED_AT = time.time()
IN_MEMORY = 512
# JAX's limit on the size of its cache counts only its own files. Ours may add this share.
_SHARE_OF_LIMIT = 0.1
_SCALARS = type(None), bool, int, float, str, bytes, range, fractions.Fraction


class _NotPlainData(Exception):
    """A value that another process could not recognise, such as a function."""


def remembered(function: _Function) -> _Function:
    """For a function of hashable, plain data that returns JSON. `__wrapped__` always computes."""

    @functools.lru_cache(IN_MEMORY)
    def recall(*arguments: Any) -> Any:
        path = _path(function.__qualname__, arguments)
        result = _read(path) if path else None
        if result is None:
            result = function(*arguments)
            if path:
                _write(path, result)
        return result

    return cast(_Function, functools.update_wrapper(recall, function))


@functools.cache
def _source_digest() -> str | None:
    """`None` if the files may not be the code that is running, as after an upgrade."""
    paths, digest = sorted(_PACKAGE.rglob("*.py")), hashlib.sha256()
    for path in paths:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    is_current = paths and all(path.stat().st_mtime <= _IMPORTED_AT for path in paths)
    return digest.hexdigest() if is_current else None


def _described(value: Any) -> Any:
    """Nested lists of strings, which are the same in every process and differ if values do."""
    kind = type(value)
    is_ours = kind.__module__.startswith("jaxkernels.")
    parts: Any
    if kind in _SCALARS or isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        parts = value.shape, value.dtype, value.tobytes()
    elif isinstance(value, jax.ShapeDtypeStruct):
        parts = value.shape, value.dtype
    elif isinstance(value, type) and hasattr(value, "dtype"):  # Such as jnp.float32.
        parts = [np.dtype(value)]
    elif kind is frozenset:
        parts = sorted(repr(_described(member)) for member in value)
    elif kind is tuple or (is_ours and isinstance(value, tuple)):
        parts = value
    elif isinstance(value, enum.Enum):
        parts = [value.name]
    elif is_ours and dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
    else:
        raise _NotPlainData(kind)
    return [kind.__module__, kind.__qualname__, *map(_described, parts)]


def _path(name: str, arguments: tuple[Any, ...]) -> pathlib.Path | None:
    folder = _config.jax_compilation_cache_dir
    # JAX reaches a bucket through a package that we do not depend on.
    if not folder or not _config.jax_enable_compilation_cache or "://" in str(folder):
        return None
    try:
        source, described = _source_digest(), _described(arguments)
    except (OSError, _NotPlainData):
        return None
    key = repr((source, np.__version__, compiler.identity(), name, described))
    digest = hashlib.sha256(key.encode()).hexdigest()
    return pathlib.Path(folder, "jaxkernels", digest) if source else None


def _sealed(path: pathlib.Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode() + b"\n" + content


def _read(path: pathlib.Path) -> Any:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry.partition(b"\n")[2]
    if entry != _sealed(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return json.loads(content)


def _write(path: pathlib.Path, result: Any) -> None:
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_sealed(path, json.dumps(result).encode()))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        if (limit := _config.jax_compilation_cache_max_size) >= 0:
            _trim(path.parent, limit * _SHARE_OF_LIMIT)


def _trim(folder: pathlib.Path, room: float) -> None:
    """Keeps the most recently used entries that fit."""
    entries = [(path.stat(), path) for path in folder.iterdir()]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
