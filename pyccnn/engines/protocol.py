"""Messages to and from Julia: mappings of arrays. `server/wire.jl` specifies the encoding."""

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

REAL, INTEGER, TEXT, MESSAGE = range(4)
type Message = Mapping[str, Any]
# Consecutive byte buffers, so that a large array is sent without a copy.
type Buffers = list[Any]


def encode(message: Message) -> Buffers:
    parts: Buffers = [struct.pack("q", len(message))]
    for name, value in message.items():
        if isinstance(value, str):
            text = value.encode()
            parts += _encode_header(name, TEXT, (len(text),)), text
        elif isinstance(value, int):  # NumPy would take ten times as long
            parts += _encode_header(name, INTEGER, ()), struct.pack("q", value)
        elif isinstance(value, float):
            parts += _encode_header(name, REAL, ()), struct.pack("d", value)
        elif isinstance(value, dict):
            parts += _encode_header(name, MESSAGE, ()), *encode(value)
        else:
            # NumPy would convert an empty tuple of integers to floats.
            data = np.asarray(value, np.int64 if isinstance(value, tuple) and not value else None)
            code, dtype = (REAL, np.float64) if data.dtype.kind == "f" else (INTEGER, np.int64)
            elements = np.ascontiguousarray(data, dtype).ravel()
            parts += _encode_header(name, code, data.shape), elements
    return parts


@functools.lru_cache(256)
def _encode_header(name: str, code: int, shape: tuple[int, ...]) -> bytes:
    name_bytes = name.encode()
    layout = f"=q{len(name_bytes)}s{2 + len(shape)}q"
    return struct.pack(layout, len(name_bytes), name_bytes, code, len(shape), *shape)


def decode(data: bytes | bytearray) -> dict[str, Any]:
    message: dict[str, Any] = {}
    offset = 8
    for _ in range(struct.unpack_from("q", data)[0]):
        (length,) = struct.unpack_from("q", data, offset)
        name_bytes, code, ndim = struct.unpack_from(f"={length}s2q", data, offset + 8)
        offset += 24 + length
        shape = struct.unpack_from(f"={ndim}q", data, offset)
        offset += 8 * ndim
        count = math.prod(shape)
        if code == TEXT:
            message[name_bytes.decode()] = data[offset : offset + count].decode(errors="replace")
            offset += count
        else:
            array = np.ndarray(shape, np.float64 if code == REAL else np.int64, data, offset)
            message[name_bytes.decode()] = array.copy() if ndim else array.item()
            offset += 8 * count
    return message
