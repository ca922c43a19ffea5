"""Parse just enough of protobuf's wire format to load an ONNX file without reading its large tensors.

`scan` walks only the messages that can hold a tensor, and copies everything else unread. What it returns is a valid
model in which each large payload has become a reference to its place in the file.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import BinaryIO

import onnx

MAX_GRAPH_BYTES = 256 << 20  # of everything but large tensors
MAX_FIELDS = 4_000_000
MAX_SUBGRAPH_DEPTH = 24
LARGE_BYTES = 4096

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MODEL_GRAPH, GRAPH_INITIALIZER = 7, 5
TENSOR_FLOATS, TENSOR_INT32S, TENSOR_RAW, TENSOR_DOUBLES = 4, 5, 9, 10
_TENSOR_EXTERNAL_DATA = 13
_PAYLOADS = (TENSOR_FLOATS, TENSOR_INT32S, TENSOR_RAW, TENSOR_DOUBLES)

# For each kind of message, the fields that lead to a tensor (numbers as in onnx.proto).
_CHILDREN = {
    "model": {MODEL_GRAPH: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", GRAPH_INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class MalformedError(Exception):
    """The bytes are not a protobuf message."""


class LimitError(Exception):
    """The file exceeds a limit on its size, its nesting or a tensor's rank."""


@dataclass(frozen=True)
class Payload:
    field: int
    span: slice


@dataclass
class Outline:
    """A serialized model whose large tensors are external, with `marker` as location and a payload index as offset."""

    model: bytes = b""
    payloads: list[Payload] = field(default_factory=list)
    # Unguessable, so that a file cannot pass off a reference of its own as one of ours.
    marker: str = field(default_factory=lambda: secrets.token_hex(16))


def varint(number: int) -> bytes:
    groups = bytearray()
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def header(number: int, length: int) -> bytes:
    """Encode the tag and length that precede a `length`-byte body in field `number`."""
    return varint(number << 3 | DELIMITED) + varint(length)


def scan(file: BinaryIO, size: int) -> Outline:
    scanner = _Scanner(file)
    scanner.outline.model = scanner.message("model", 0, size, depth=0)
    return scanner.outline


class _Scanner:
    def __init__(self, file: BinaryIO) -> None:
        self.outline = Outline()
        self._file = file
        self._copied = self._fields = 0

    def message(self, kind: str, start: int, stop: int, depth: int) -> bytes:
        if depth > MAX_SUBGRAPH_DEPTH + 1:
            raise LimitError(f"its subgraphs nest more than {MAX_SUBGRAPH_DEPTH} deep")
        if kind == "tensor":
            return self._tensor(start, stop)
        parts, kept_from = [], start
        while start < stop:
            number, wire_type, body = self._field(start, stop)
            child = _CHILDREN[kind].get(number)
            if child and wire_type == DELIMITED and body.stop - body.start >= LARGE_BYTES:
                inner = self.message(child, body.start, body.stop, depth + (child == "graph"))
                parts += [self._copy(kept_from, start), header(number, len(inner)), inner]
                kept_from = body.stop
            start = body.stop
        return b"".join([*parts, self._copy(kept_from, stop)])

    def _tensor(self, start: int, stop: int) -> bytes:
        found: tuple[int, Payload] | None = None
        position = start
        while position < stop:
            number, wire_type, body = self._field(position, stop)
            holds_values = number in _PAYLOADS and (wire_type != DELIMITED or body.stop > body.start)
            if holds_values and found is None and body.stop - body.start >= LARGE_BYTES:
                found = position, Payload(number, body)
            elif holds_values or number == _TENSOR_EXTERNAL_DATA:
                return self._copy(start, stop)  # the values are split across fields, so let protobuf merge them
            position = body.stop
        if found is None:
            return self._copy(start, stop)
        position, payload = found
        # Protobuf merges messages that are concatenated, so these fields can simply follow the tensor's own.
        reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
        reference.external_data.add(key="location", value=self.outline.marker)
        reference.external_data.add(key="offset", value=str(len(self.outline.payloads)))
        self.outline.payloads.append(payload)
        kept = self._copy(start, position) + self._copy(payload.span.stop, stop)
        return b"".join([kept, reference.SerializeToString()])

    def _field(self, start: int, stop: int) -> tuple[int, int, slice]:
        """The number, the wire type and the body of the field that begins at `start`."""
        self._fields += 1
        if self._fields > MAX_FIELDS:
            raise LimitError(f"its graph has more than {MAX_FIELDS:,} parts")
        self._file.seek(start)
        head = self._file.read(20)
        key, used = _take_varint(head, 0)
        number, wire_type = key >> 3, key & 7
        if wire_type == DELIMITED:
            length, used = _take_varint(head, used)
        elif wire_type == VARINT:
            length = _take_varint(head, used)[1] - used
        elif wire_type in (FIXED32, FIXED64):
            length = 4 if wire_type == FIXED32 else 8
        else:
            raise MalformedError(f"no field starts at byte {start}")
        if number == 0:
            raise MalformedError(f"no field starts at byte {start}")
        if start + used + length > stop:
            raise MalformedError(f"the field at byte {start} runs past the end")
        return number, wire_type, slice(start + used, start + used + length)

    def _copy(self, start: int, stop: int) -> bytes:
        self._copied += stop - start
        if self._copied > MAX_GRAPH_BYTES:
            raise LimitError(f"its graph takes more than {MAX_GRAPH_BYTES >> 20} MB without the weights")
        self._file.seek(start)
        return self._file.read(stop - start)


def _take_varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for group, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * group
        if byte < 0x80:
            return number, start + group + 1
    raise MalformedError("a number has no end")
