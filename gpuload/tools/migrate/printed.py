"""Read back the calls that a recipe prints. Nothing in the text is run."""

import ast
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

_NAMES = {"inf": math.inf, "nan": math.nan, "np": np, "torch": torch}
_ROUNDING = 1e-3  # NumPy prints eight decimals of an array, and fewer if the user asked it to


def lines_of_group(text: str) -> list[str]:
    """The arguments of `compose`, `one_of` or `views`. Each starts a line, and may take several."""
    indented = text.partition("(\n")[2].removesuffix(")")
    body = re.sub(r"(?m)^    ", "", indented)
    return re.split(r",\n(?![\s)])", body)[:-1]


def options_of_step(text: str, names: Iterable[str]) -> dict[str, str]:
    """The text of each option in a call such as `random_gain(gain=(1, 2), p=0.5)`."""
    body = text.partition("(")[2].removesuffix(")")
    _, *parts = re.split(rf"(?:^|, )({'|'.join(names)})=", body)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def is_literal(text: str) -> bool:
    """Whether it is made of Python's own values, which print with all their digits."""
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return False
    return True


def value_of(text: str, exact: Sequence[float] = ()) -> Any:
    """An option's value. `exact` holds the numbers that its NumPy arrays were rounded from."""
    return _evaluate(ast.parse(text, mode="eval").body, exact)


def _evaluate(node: ast.expr, exact: Sequence[float]) -> Any:
    match node:
        case ast.Tuple(items):
            return tuple(_evaluate(item, exact) for item in items)
        case ast.List(items) | ast.Set(items):
            return [_evaluate(item, exact) for item in items]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, exact)
        case ast.Name(name) if name in _NAMES:
            return _NAMES[name]
        case ast.Attribute(ast.Name("np" | "torch" as module), name):  # such as torch.float16
            return getattr(_NAMES[module], name)
        case ast.Call():
            return _evaluate_call(node, exact)
    return ast.literal_eval(node)


def _evaluate_call(node: ast.Call, exact: Sequence[float]) -> Any:
    match node:
        case ast.Call(ast.Name("range"), ends):
            return range(*map(ast.literal_eval, ends))
        case ast.Call(ast.Name("array"), [items]):
            return _unrounded(_evaluate(items, exact), exact)
        case ast.Call(ast.Attribute(_, "float16" | "float32" as dtype), [number]):
            return np.dtype(dtype).type(_evaluate(number, exact))
        case ast.Call(_, [content]):  # such as torch.Size([8, 8]) or np.int64(3)
            return _evaluate(content, exact)
        case ast.Call(_, [], fields):  # a named tuple
            return tuple(_evaluate(field.value, exact) for field in fields)
    raise ValueError(f"{ast.unparse(node)} is no value that can be read back")


def _unrounded(value: Any, exact: Sequence[float]) -> Any:
    if isinstance(value, list):
        return [_unrounded(item, exact) for item in value]
    if not isinstance(value, float):
        return value
    near = [n for n in exact if math.isclose(n, value, rel_tol=_ROUNDING, abs_tol=_ROUNDING)]
    return min(near, key=lambda number: abs(number - value), default=value)
