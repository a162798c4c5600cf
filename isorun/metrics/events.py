"""Reads the scalars out of one TensorBoard event, without needing TensorBoard or protobuf.

An event is a protocol buffer. The field numbers below come from TensorFlow's event.proto, summary.proto and
tensor.proto, and never change.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_VARINT = 0
_EIGHT_BYTES = 1
_BYTES = 2
_FOUR_BYTES = 5
_WALL_TIME = 1
_STEP = 2
_SUMMARY = 5
_TAG = 1
_SIMPLE_VALUE = 2
_TENSOR = 8
_DTYPE = 1
_SHAPE = 2
_CONTENT = 4
_FLOATS = 5
_DOUBLES = 6
_FORMATS = {1: "<f", 2: "<d"}  # struct formats for TensorFlow's float and double dtypes


class Event(NamedTuple):
    """The scalars of one TensorBoard event, by tag, with its time and step."""

    time: float
    step: int
    scalars: dict[str, float]


def parse_event(record: bytes) -> Event | None:
    """Parses one TensorBoard event. Returns None if it is damaged."""
    try:
        fields = dict(_fields(record))
        values = (dict(_fields(value)) for _, value in _fields(fields.get(_SUMMARY, b"")))
        scalars = {value[_TAG].decode(errors="replace"): _read_scalar(value) for value in values if _TAG in value}
        (time,) = struct.unpack("<d", fields.get(_WALL_TIME, bytes(8)))
        step = _varint(fields.get(_STEP, b"\0"), 0)[0]
    except (IndexError, KeyError, struct.error):
        return None
    numbers = {tag: number for tag, number in scalars.items() if number is not None}
    return Event(time, step - (1 << 64) if step >> 63 else step, numbers)


def _read_scalar(value: dict[int, bytes]) -> float | None:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", value[_SIMPLE_VALUE])[0])
    tensor = dict(_fields(value.get(_TENSOR, b"")))
    form = _FORMATS.get(tensor.get(_DTYPE, b"\0")[0])
    number = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES)
    return float(struct.unpack(form, number)[0]) if form and number and not tensor.get(_SHAPE) else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the raw bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        kind = key & 7
        if kind == _VARINT:
            length = _varint(message, at)[1] - at
        elif kind == _BYTES:
            length, at = _varint(message, at)
        else:
            length = {_EIGHT_BYTES: 8, _FOUR_BYTES: 4}[kind]
        yield key >> 3, message[at : at + length]
        at += length


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Returns the protobuf integer that begins at this offset, and the offset after it."""
    value = shift = 0
    while message[at] & 0x80:
        value |= (message[at] & 0x7F) << shift
        at = at + 1
        shift = shift + 7
    return value | message[at] << shift, at + 1
