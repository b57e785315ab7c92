"""Microsoft's DXC, which ships as a library of COM objects."""

import ctypes
import uuid
from ctypes import byref, c_char_p, c_long, c_size_t, c_uint32, c_void_p, c_wchar_p

COMPILER_CLASS = uuid.UUID("73e22d93-e6ce-47f3-b5bf-f0664f39c1b0").bytes_le
COMPILER_3 = uuid.UUID("228b4687-5a6a-4730-900c-9702b2203f54").bytes_le
RESULT = uuid.UUID("58346cda-dde7-4497-9461-6f87af5e0659").bytes_le
# Places in the tables of methods: of a compiler, of its result, and of a blob.
COMPILE, GET_STATUS, GET_ERRORS, GET_POINTER, GET_SIZE = 3, 3, 5, 3, 4
UTF_8 = 65001


class Buffer(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("size", c_size_t), ("encoding", c_uint32))


def errors(hlsl, entry):
    """Why DXC refuses this compute shader, or None."""
    compiler, result, log, status = c_void_p(), c_void_p(), c_void_p(), c_long()
    ctypes.OleDLL("dxcompiler.dll").DxcCreateInstance(COMPILER_CLASS, COMPILER_3, byref(compiler))
    text = hlsl.encode()
    flags = ["-E", entry, "-T", "cs_6_0", "-HV", "2018", "-Ges", "-no-warnings"]
    source, listed = Buffer(text, len(text), UTF_8), (c_wchar_p * len(flags))(*flags)
    call(compiler, COMPILE, byref(source), listed, len(flags), None, RESULT, byref(result))
    call(result, GET_STATUS, byref(status))
    if status.value == 0:
        return None
    call(result, GET_ERRORS, byref(log))
    start, size = (call(log, method, returns=c_size_t) for method in (GET_POINTER, GET_SIZE))
    return ctypes.string_at(start, size).decode()


def call(instance, method, *arguments, returns=ctypes.HRESULT):
    methods = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.WINFUNCTYPE(returns, *[c_void_p] * (1 + len(arguments)))(methods[method])(
        instance, *arguments
    )
