"""The kernels' source, and the structs, enums and signatures that it declares.

Python takes these from the source instead of repeating them, so the two cannot drift apart.
"""

import functools
import re
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch

OPTIONS = ("--std=c++17",)
_FILES = ("common.cu", "parse.cu", "verify.cu", "assemble.cu")
_DTYPES = {"u8": torch.uint8, "int": torch.int32}  # anything else is i64, or a struct of them


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    pointer: bool


@functools.cache
def text() -> str:
    folder = resources.files(__package__) / "kernels"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in _FILES)


def _declared(pattern: str) -> str:
    match = re.search(pattern, re.sub(r"//.*", "", text()), re.DOTALL)
    if match is None:
        raise LookupError(f"the kernel source declares nothing like {pattern}")
    return match[1]


@functools.cache
def fields(struct: str) -> tuple[str, ...]:
    return tuple(re.findall(r"i64 (\w+);", _declared(rf"struct {struct} {{(.*?)}}")))


@functools.cache
def enum(name: str) -> dict[str, int]:
    pairs = re.findall(r"(\w+) = (\d+)", _declared(rf"enum {name} {{(.*?)}}"))
    return {key: int(value) for key, value in pairs}


@functools.cache
def signature(kernel: str) -> tuple[Parameter, ...]:
    found = re.findall(r"(\w+)(\*?) (\w+)(?:,|$)", _declared(rf"void {kernel}\((.*?)\)"))
    return tuple(
        Parameter(name, _DTYPES.get(c, torch.int64), bool(star)) for c, star, name in found
    )


def rows(struct: str, **columns: Any) -> np.ndarray:
    """An array of a struct, as int64 with the fields along the last axis."""
    if columns.keys() != set(fields(struct)):
        raise TypeError(f"{struct} has the fields {fields(struct)}, not {tuple(columns)}")
    ordered = np.broadcast_arrays(*[columns[name] for name in fields(struct)])
    return np.stack(ordered, axis=-1, dtype=np.int64)
