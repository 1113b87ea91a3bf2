"""openpi's wire format: msgpack, with each NumPy array as a map of its bytes, type and shape. Nothing is pickled."""

from typing import Any

import msgpack
import numpy as np

NUMERIC = "biuf"


def pack(message: Any) -> bytes:
    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC:
            return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
        return value.item()  # a NumPy scalar

    return msgpack.packb(message, default=encode)


def unpack(data: bytes) -> Any:
    def decode(value: dict) -> Any:
        if b"__npgeneric__" in value:
            return value[b"data"]
        if b"__ndarray__" not in value:
            return value
        dtype = np.dtype(value[b"dtype"])
        if dtype.kind not in NUMERIC:
            raise ValueError(f"an array has the type {dtype}, and not that of a number")
        return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"])

    return msgpack.unpackb(data, object_hook=decode)
