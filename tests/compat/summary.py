"""Results in a few bytes each, and how they are compared.

Integers, text, shapes and dtypes go into a hash, and must always be identical.

Floats go into a second hash, which must match on a machine that rounds as the recording one did.
`rounding()` tells: it hashes what torch and NumPy compute for some fixed inputs, without gpuload.
On any other machine, evenly spaced values and the mean magnitude must be close instead.
"""

import functools
import hashlib
from collections.abc import Mapping

import numpy as np
import torch

KEPT_VALUES = 23  # a prime, so that they do not all lie in one column
TOLERANCE = 2e-4  # as a fraction of the mean magnitude


def _hash(parts):
    return hashlib.sha256(b"|".join(parts)).hexdigest()[:12]


@functools.cache
def rounding():
    """Equal on two machines only if they round alike."""
    x = torch.arange(1, 4097, dtype=torch.float32) / 1000
    names = ("exp", "log", "sin", "cos", "tan", "sqrt", "erfinv", "sum", "std")
    results = [getattr(torch, name)(x / 5) for name in names]
    results += [x**1.3, torch.lerp(x, x.flip(0), x / 5), x.view(64, 64) @ x.view(64, 64)]
    results.append(torch.conv2d(x.view(1, 1, 64, 64), x[:25].view(1, 1, 5, 5)))
    results = [result.numpy() for result in results] + [np.log(x.numpy()), x.numpy().sum()]
    kernels = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {np.__version__}"
    return f"{kernels} {_hash([result.tobytes() for result in results])}"


def _leaves(value, name):
    """Each array or plain value. The items of a list, such as of batches, have the same names."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}/{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, name)
    else:
        yield name, value.numpy() if isinstance(value, torch.Tensor) else value


def _summarize_leaves(leaves):
    exact, floats = [], []
    for leaf in leaves:
        array = np.asarray(leaf)
        exact.append(f"{array.dtype.str} {array.shape}".encode())
        if array.dtype.kind == "f":
            floats.append(array.ravel())
        else:
            exact.append(repr(array.tolist()).encode())
    if not floats:
        return {"exact": _hash(exact)}
    values = np.concatenate(floats).astype(np.float64)
    missing = np.isnan(values)
    values[missing] = 0
    kept = np.linspace(0, len(values) - 1, min(len(values), KEPT_VALUES)).astype(int)
    return {
        "exact": _hash([*exact, missing.tobytes()]),
        "bits": _hash([values.tobytes()]),
        "close": [float(f"{value:.6g}") for value in (np.abs(values).mean(), *values[kept])],
    }


def summarize(result):
    """A dict for JSON, with an item for each named part of `result`."""
    named = {}
    for name, leaf in _leaves(result, ""):
        named.setdefault(name, []).append(leaf)
    return {name: _summarize_leaves(leaves) for name, leaves in named.items()}


def _comparable(found, recorded):
    """A state may record more than it did."""
    return {name: v for name, v in found.items() if name in recorded or "/details/" not in name}


def same(found, recorded):
    """Whether two summaries are identical."""
    return _comparable(found, recorded) == recorded


def assert_matches(result, recorded, recorded_rounding):
    found = _comparable(summarize(result), recorded)
    assert found.keys() == recorded.keys(), f"names differ: {found.keys() ^ recorded.keys()}"
    for name, old in recorded.items():
        new = found[name]
        assert new["exact"] == old["exact"], f"{name}: integers, text, shapes or dtypes differ"
        if "close" not in old:
            continue
        margin = TOLERANCE * old["close"][0]
        np.testing.assert_allclose(new["close"], old["close"], TOLERANCE, margin, err_msg=name)
        if rounding() == recorded_rounding:
            assert new["bits"] == old["bits"], f"{name}: floats are close, but not identical"
