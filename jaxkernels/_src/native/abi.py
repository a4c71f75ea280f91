"""The structures of XLA's foreign function interface that the handler uses.

They follow `xla/ffi/api/c_api.h`, as far as the last field that is used. jaxlib ships that header,
so `version` can tell whether any jaxlib, however new, still lays them out this way.
"""

import ctypes
import functools
import pathlib
import re
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

MAJOR_VERSION, METADATA_EXTENSION, INSTANTIATE, EXECUTE, INTERNAL_ERROR = 0, 1, 0, 3, 13
COMPLEX64 = 15
_CONSTANTS = {
    "DataType_C64": COMPLEX64,
    "API_MAJOR": MAJOR_VERSION,
    "Extension_Metadata": METADATA_EXTENSION,
    "ExecutionStage_INSTANTIATE": INSTANTIATE,
    "ExecutionStage_EXECUTE": EXECUTE,
    "Error_Code_INTERNAL": INTERNAL_ERROR,
}
_LATER_NAMES = {"XLA_FFI_InternalExtension": "XLA_FFI_Extension_Base"}
# A field with this in its name only holds a place, and may have any name in the header.
_UNUSED = "unused"

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)

# With each, whether it is whole: one that we allocate, or that another holds, must not have grown.
_structures: list[tuple[Any, bool]] = []


def _struct(name: str, is_whole: bool = False, /, **fields: Any) -> Any:
    structure = type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": list(fields.items())})
    _structures.append((structure, is_whole))
    return structure


def _extensible(name: str, is_whole: bool = False, /, **fields: Any) -> Any:
    return _struct(name, is_whole, struct_size=c_size_t, extension_start=c_void_p, **fields)


def _whole(name: str, /, **fields: Any) -> Any:
    return _extensible(name, True, **fields)


ByteSpan = _struct("ByteSpan", True, ptr=c_void_p, len=c_size_t)
Scalar = _struct("Scalar", dtype=c_int32, value=c_void_p)
Buffer = _extensible("Buffer", dtype=c_int32, data=c_void_p)
Args = _whole("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _whole("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _extensible(
    "CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets, attrs=Attrs
)

ApiVersion = _whole("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=ApiVersion, traits=c_int32)
ExtensionBase = _struct("Extension_Base", True, struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = _struct("Metadata_Extension", extension_base=ExtensionBase, metadata=c_void_p)

CreateError = _whole("Error_Create_Args", message=c_void_p, errc=c_int32)
DestroyError = _whole("Error_Destroy_Args", error=c_void_p)
Schedule = _whole("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
CountThreads = _whole("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
TypeInfo = _whole("TypeInfo", deleter=c_void_p)
RegisterType = _whole("Type_Register_Args", name=ByteSpan, type_id=c_void_p, type_info=c_void_p)
SetState, GetState = (
    _whole(f"State_{verb}_Args", ctx=c_void_p, stage=c_int32, type_id=c_void_p, state=c_void_p)
    for verb in ("Set", "Get")
)

_FUNCTIONS = (
    *("Error_Create", None, "Error_Destroy", None, None, "Type_Register", None, "State_Set"),
    *("State_Get", None, None, "ThreadPool_Schedule", "ThreadPool_NumThreads"),
)
Api = _extensible(
    "Api",
    api_version=ApiVersion,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name or _UNUSED + str(i)}": c_void_p for i, name in enumerate(_FUNCTIONS)},
)


def _is_declared_as(field: tuple[str, Any], declaration: str) -> bool:
    name, kind = field
    *words, declared_name = declaration.replace("*", " * ").split()
    if name != declared_name and _UNUSED not in name:
        return False
    if issubclass(kind, ctypes.Structure):
        return words == [kind.__name__]
    is_wide = bool({"*", "size_t", "int64_t", "uint64_t"}.intersection(words))
    return ctypes.sizeof(kind) == (8 if is_wide else 4)


def _has(bodies: dict[str, str], structure: Any, is_whole: bool) -> bool:
    fields, declared = structure._fields_, bodies.get(structure.__name__, "").split(";")[:-1]
    fits = len(declared) == len(fields) if is_whole else len(declared) >= len(fields)
    return fits and all(map(_is_declared_as, fields, declared))


@functools.cache
def version() -> tuple[int, int] | None:
    """That of this jaxlib's interface, or `None` if it differs from what is written here."""
    path = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    header = re.sub(r"//.*", "", path.read_text("utf-8")) if path.is_file() else ""
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", header)
    header = re.sub(r"\(\*(\w+)\)\(.*?\)", r"* \1", header)  # A pointer to a function.
    for later, first in _LATER_NAMES.items():
        header = header.replace(later, first)
    numbers = {k: int(v) for k, v in re.findall(r"XLA_FFI_(\w+) (?:= )?(\d+)\b", header)}
    bodies = dict(re.findall(r"struct (\w+) {(.*?)}", header, re.S))
    if "API_MINOR" not in numbers or not _CONSTANTS.items() <= numbers.items():
        return None
    is_same = all(_has(bodies, structure, is_whole) for structure, is_whole in _structures)
    return (MAJOR_VERSION, numbers["API_MINOR"]) if is_same else None
