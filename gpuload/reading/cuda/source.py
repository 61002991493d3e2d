"""The kernels' source, their signatures, and tables of their structs."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from gpuload.reading.declarations import Declarations

OPTIONS = ("--std=c++17",)
KERNELS = Declarations(
    "gpuload.reading.cuda",
    "kernels",
    ("common.cu", "parse.cu", "verify.cu", "predictor.cu", "assemble.cu"),
)
fields, enum = KERNELS.fields, KERNELS.enum


class Parameter(NamedTuple):
    name: str
    pointer: bool


def text() -> str:
    return KERNELS.text


@functools.cache
def signature(kernel: str) -> tuple[Parameter, ...]:
    found = re.findall(r"(\*?) (\w+)(?:,|$)", KERNELS.find(rf"void {kernel}\((.*?)\)"))
    return tuple(Parameter(name, bool(star)) for star, name in found)


def rows(struct: str, **columns: Any) -> np.ndarray:
    """An array of a struct, as int64 with the fields along the last axis."""
    names = fields(struct)
    if columns.keys() != set(names):
        raise TypeError(f"{struct} has the fields {names}, not {tuple(columns)}")
    table = np.empty((*np.broadcast(*columns.values()).shape, len(names)), np.int64)
    for number, name in enumerate(names):
        table[..., number] = columns[name]
    return table
