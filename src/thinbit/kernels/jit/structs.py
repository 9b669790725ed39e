"""Packing a kernel's arguments by name. The layout is read from the struct in the kernel's own source."""

import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from thinbit.arithmetic import round_up

MAP_BYTES = 128
SCALARS = {"short": "h", "int": "i", "u32": "I", "u64": "Q", "float": "f"}
_NOT_A_FIELD = re.compile(r"\s*(?:$|(?:using|static|static_assert|struct|template|__device__)\b)")
_DECLARATOR = re.compile(r"(\w+)(?:\[(\w+)\])?$")

Convert = Callable[[Any], Any]


class Struct:
    """A C++ struct of scalars, pointers, TMA descriptors, other such structs, and arrays of those.

    A pointer takes a tensor or None, a descriptor bytes, a struct a mapping or None for zeros, and an array a
    sequence.
    """

    def __init__(self, name: str, code: str, constants: Mapping[str, float]) -> None:
        body = re.search(rf"^struct {name}\b[^{{;]*\{{(.*?)^\}};", code, re.MULTILINE | re.DOTALL)
        if body is None:
            raise ValueError(f"{name} is neither a struct of the kernel, nor one of {', '.join(SCALARS)} or a pointer.")
        self.name, self.alignment = name, 1
        self._converters: list[tuple[str, Convert]] = []
        layout = "<"
        for declaration in _fields(name, body[1]):
            declarators = re.sub(r"<.*>|\bconst ", "", declaration).split(",")
            for declarator in declarators:
                field, count = _DECLARATOR.findall(declarator)[0]
                kind = "*" if "*" in declarator else declarators[0].split()[0]
                item, alignment, convert = _type(kind, code, constants)
                if count:
                    item, convert = _array(item, convert, int(constants.get(count, count)))
                layout += f"{-struct.calcsize(layout) % alignment}x{item}"
                self.alignment = max(self.alignment, alignment)
                self._converters.append((field, convert))
        end = struct.calcsize(layout)
        self.size = round_up(max(end, 1), self.alignment)
        self._pack = struct.Struct(f"{layout}{self.size - end}x").pack

    def pack(self, fields: Mapping[str, Any]) -> bytes:
        """Every field must be given, and no other."""
        if len(fields) != len(self._converters):
            raise TypeError(f"{self.name} has the fields {[name for name, _ in self._converters]}, not {[*fields]}.")
        return self._pack(*[convert(fields[name]) for name, convert in self._converters])


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fields(name: str, body: str) -> list[str]:
    """The declarations of a struct's data members."""
    body, blocks = re.sub(r"//.*", "", body), 1
    while blocks:
        body, blocks = re.subn(r"\{[^{}]*\}", ";", body)
    fields = [declaration.strip() for declaration in body.split(";") if not _NOT_A_FIELD.match(declaration)]
    for field in fields:
        if "=" in field or "(" in field:
            raise ValueError(f"{name} has `{field}`. The launcher sets every field, so give it only a type and a name.")
    return fields


def _type(kind: str, code: str, constants: Mapping[str, float]) -> tuple[str, int, Convert]:
    """Its format for the `struct` module, its alignment, and the conversion of a Python value to that format."""
    if kind == "*":
        return "Q", 8, address
    if kind == "TensorMap":
        return f"{MAP_BYTES}s", 64, bytes
    if kind in SCALARS:
        return SCALARS[kind], struct.calcsize(SCALARS[kind]), float if kind == "float" else int
    inner = Struct(kind, code, constants)
    return f"{inner.size}s", inner.alignment, lambda fields: b"" if fields is None else inner.pack(fields)


def _array(item: str, convert: Convert, count: int) -> tuple[str, Convert]:
    array = struct.Struct("<" + item * count)
    return f"{array.size}s", lambda values: array.pack(*map(convert, values))
