"""The structures of XLA's foreign function interface that the handler uses.

They follow `xla/ffi/api/c_api.h`, as far as the last field that is used. A test compares them with
the header that jaxlib ships.
"""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

VERSION = (0, 3)
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)


def _struct(name: str, **fields: Any) -> Any:
    return type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, **fields: Any) -> Any:
    return _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


ByteSpan = _struct("ByteSpan", ptr=c_void_p, len=c_size_t)
Scalar = _struct("Scalar", dtype=c_int32, value=c_void_p)
Buffer = _extensible("Buffer", dtype=c_int32, data=c_void_p)
Args = _extensible("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _extensible("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _extensible(
    "CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets, attrs=Attrs
)

ApiVersion = _extensible("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=ApiVersion, traits=c_int32)
ExtensionBase = _struct("Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = _struct("Metadata_Extension", extension_base=ExtensionBase, metadata=c_void_p)

CreateError = _extensible("Error_Create_Args", message=c_void_p, errc=c_int32)
DestroyError = _extensible("Error_Destroy_Args", error=c_void_p)
Schedule = _extensible("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
CountThreads = _extensible("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)

_FUNCTIONS = (
    *("Error_Create", "Error_GetMessage", "Error_Destroy", "Handler_Register", "Stream_Get"),
    *("Type_Register", "ExecutionContext_Get", "State_Set", "State_Get", "DeviceMemory_Allocate"),
    *("DeviceMemory_Free", "ThreadPool_Schedule", "ThreadPool_NumThreads"),
)
Api = _extensible(
    "Api",
    api_version=ApiVersion,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS},
)
