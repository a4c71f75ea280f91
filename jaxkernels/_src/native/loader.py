"""A kernel's machine code as a call's attributes, and in memory while an executable needs it.

Stored programs hold these attributes, so their names and meanings must stay.
"""

import base64
import collections
import ctypes
import hashlib
import threading
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

from jaxkernels._src.native import cache, compiler, cores, runtime, target

_Kept = TypeVar("_Kept")

_RECENT_KERNELS = 512
_FEW_SITES = 64


def for_good(value: _Kept) -> _Kept:
    """Keeps `value` even when Python shuts down, since XLA's threads may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


_lock = threading.Lock()
_recent: collections.OrderedDict[int, str] = collections.OrderedDict()
_libraries: weakref.WeakValueDictionary[int, compiler.Library] = weakref.WeakValueDictionary()
_sites: list[tuple[runtime.Site, compiler.Library]] = for_good([])
_sites_after_sweep = 0


def pack(text: str) -> str:
    """The machine code of some IR, as text."""
    return base64.b64encode(zlib.compress(compiler.object_code(text))).decode()


# So that another process finds the code for a shape that none has met.
_stored_pack = cache.remembered(pack)


def unpack(code: str) -> bytes:
    return zlib.decompress(base64.b64decode(code))


def build(text: str, *, serves_any_size: bool) -> dict[str, Any]:
    """The attributes that carry a kernel. Equal IR is compiled once, and loaded once."""
    key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
    compile_ir = _stored_pack if serves_any_size else pack
    code = _recent.get(key) or compile_ir(text.replace(runtime.ENTRY, f"k{key}"))
    with _lock:
        _recent[key] = code
        _recent.move_to_end(key)
        if len(_recent) > _RECENT_KERNELS:
            _recent.popitem(last=False)
    return {"code": code, "key": key, "instructions": " ".join(target.instructions())}


def load(attributes: Mapping[str, Any], thread_key: int) -> runtime.Site:
    """What the handler needs to run a call. It is freed some time after it is marked as dropped."""
    # Programs stored by version 0.1.0 do not say what they need.
    needed = attributes.get("instructions", "").split()
    if missing := [name for name in needed if name not in target.instructions()]:
        raise RuntimeError(
            f"the program was compiled for a processor with {', '.join(missing)}, which this one "
            "lacks; compile it again here, or store it with jax.export"
        )
    key, workers = attributes["key"], min(attributes["workers"], cores.usable())
    with _lock:
        library = _libraries.get(key) or compiler.Library(unpack(attributes["code"]))
        site = runtime.Site(library.address(f"k{key}"), attributes["tasks"], workers, thread_key)
        _libraries[key] = library
        _sites.append((site, library))
        _sweep()
    return site


def _sweep() -> None:
    """XLA drops an executable on any thread, and even at exit, so it leaves the freeing to us."""
    global _sites_after_sweep
    if len(_sites) > _sites_after_sweep + _sites_after_sweep // 8 + _FEW_SITES:
        _sites[:] = [(site, library) for site, library in _sites if not site.is_dropped]
        _sites_after_sweep = len(_sites)
