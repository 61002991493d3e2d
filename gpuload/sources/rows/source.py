"""`gl.rows`: samples along the first axis of arrays, in one file or in many."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gpuload.common.fingerprint import digest
from gpuload.common.options import as_dtype, as_names, format_bytes, parse_bytes
from gpuload.common.segments import starts
from gpuload.formats import hdf5
from gpuload.formats.array import Array
from gpuload.formats.open import open_array
from gpuload.reading.reader import PlanningReader, Reader
from gpuload.reading.routing.routes import Route
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda
from gpuload.sources.core import batch as parts
from gpuload.sources.core.batch import Parts, Ragged
from gpuload.sources.core.source import Source
from gpuload.sources.rows import fields as row_fields
from gpuload.sources.rows.fields import Field
from gpuload.storage import paths, patterns
from gpuload.tables.column import Column

_RESERVED = ("index", "file_index", "source_index")
_GPU_SHARE = 0.25  # of the free memory, since the model has yet to take its own
_ON_HOST = Route("host", "the rows are preloaded in host memory")
_ON_GPU = Route("resident", "the rows are preloaded on the GPU")


class Rows(Source):
    """See `gl.rows`."""

    def __init__(self, fields: dict[str, Field], counts: np.ndarray, budget: int) -> None:
        self._fields, self._counts = fields, counts
        self._starts, self._length = starts(counts), int(counts.sum())
        self._nbytes = sum(field.nbytes for field in fields.values())
        self._preloading = self._nbytes <= budget
        self._widths = next((field.widths for field in fields.values() if field.ragged), None)
        self._held: dict[Cuda | None, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        lines = [
            f"\n    {name}: {field.dtype} {('ragged',) * field.ragged + field.unit}"
            + ", one for each file" * field.constant
            for name, field in self._fields.items()
        ]
        kept = "preloaded" if self._preloading else "read as needed"
        size = f"{format_bytes(self._nbytes)}, {kept}"
        return f"{len(self):,} rows in {len(self._counts):,} files ({size}){''.join(lines)}"

    def identity(self) -> dict[str, Any]:
        fields = {
            name: digest([os.path.basename(array.name) for array in field.arrays], field.widths)
            for name, field in self._fields.items()
        }
        return {"kind": "rows", "counts": digest(self._counts), "fields": fields}

    @property
    def reads_storage(self) -> bool:  # type: ignore[override]
        return not self._preloading and any(
            array.chunked or array.remote for f in self._fields.values() for array in f.arrays
        )

    def _units(self, reader: Reader) -> dict[str, Any]:
        gpu = reader.gpu
        if gpu not in self._held:
            units = self._held.get(None) or {
                n: f.preload(Reader(None)) for n, f in self._fields.items()
            }
            if gpu is not None and self._nbytes <= _GPU_SHARE * gpu.free_bytes():
                with contextlib.suppress(torch.OutOfMemoryError):
                    units = {name: row_fields.upload(each, gpu) for name, each in units.items()}
            self._held.setdefault(gpu, units)
        return self._held[gpu]

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        files, rows, gpu = np.zeros_like(indices), indices, reader.gpu
        if len(self._counts) > 1:
            files = self._starts.searchsorted(indices, "right") - 1
            rows = indices - self._starts[files]
        found: Parts = {}
        if not self._preloading:
            found = {name: field.fetch(files, rows, reader) for name, field in self._fields.items()}
        elif not isinstance(reader, PlanningReader):
            for name, units in self._units(reader).items():
                route = _ON_HOST
                if gpu and isinstance(units, torch.Tensor):
                    gpu.keep(units)
                    route = _ON_GPU
                found[name] = self._fields[name].select(units, files, rows, gpu)
            reader.tally.add(route)
        if self._widths is not None:
            lengths = self._widths[files]
            found = {
                n: Ragged(v, lengths) if self._fields[n].ragged else v for n, v in found.items()
            }
            found |= parts.ragged_layout(lengths)
        found["file_index"] = files
        return found

    def column(self, name: str) -> Column:
        files = np.repeat(np.arange(len(self._counts)), self._counts)
        if name == "file_index":
            return Column(files)
        single = {n: f for n, f in self._fields.items() if not f.ragged and set(f.unit) <= {1}}
        if name not in single:
            raise ValueError(
                f"gl.rows has no column {name!r}: those with one number a row are "
                f"{['file_index', *single]}"
            )
        values = single[name].preload(Reader(None)).reshape(-1)
        return Column(values[files] if single[name].constant else values)


def _matches(where: Any) -> list[tuple[Any, str | None]]:
    """What each array is opened from, and what the wildcards stood for."""
    if isinstance(where, list | tuple):
        return [(each, None) for item in where for each, _ in _matches(item)]
    if not isinstance(where, str | os.PathLike) or paths.is_url(where):
        return [(where, None)]
    text = os.fspath(where).replace(os.sep, "/")
    if os.path.exists(paths.local_path(text)) or not patterns.is_pattern(text):
        return [(where, None)]
    if found := patterns.expand(text):
        return [(match.path, match.key) for match in found]
    # The pattern may lead on into HDF5 or .npz files.
    outer, inner = text, ""
    while "/" in outer and not found:
        outer, _, name = outer.rpartition("/")
        inner, found = f"{name}/{inner}".rstrip("/"), patterns.expand(outer or "/")
    inside: list[tuple[Any, str | None]] = []
    for file in (match for match in found if os.path.isfile(match.path)):
        target = paths.resolve(file.path)
        extent = target.location.find() if target.format == "hdf5" else None
        names = sorted(hdf5.dataset_names(extent.file)) if extent else [inner]
        hits = filter(None, map(patterns.matcher(inner).fullmatch, names))
        inside += [(f"{file.path}/{hit[0]}", "/".join([file.key, *hit.groups()])) for hit in hits]
    if not inside:
        raise FileNotFoundError(f"no array matches {text!r}")
    return inside


def _constants(arrays: dict[str, list[Array]], ragged: tuple[str, ...]) -> set[str]:
    """The fields that can only be one for each file: scalars, and lists of a file's atoms."""
    lead = max(arrays.values(), key=lambda each: each[0].ndim)
    found = set()
    for name, own in arrays.items():
        pairs = list(zip(own, lead, strict=True))
        by_atom = all(a.ndim == 1 and b.ndim > 2 and a.shape[0] == b.shape[1] for a, b in pairs)
        by_row = all(a.shape[:1] == b.shape[:1] for a, b in pairs)
        if own[0].ndim <= (name in ragged) or (by_atom and not by_row):
            found.add(name)
        elif by_atom:
            warnings.warn(
                f"{name!r} is taken to have a value for each row, but would fit the second axis of "
                f"{lead[0].name} as well: pass per_file=[{name!r}], or per_file=[]",
                stacklevel=3,
            )
    return found


def rows(
    fields: Mapping[str, Any],
    preload: int | str | bool = "1GB",
    ragged: str | Iterable[str] = (),
    *,
    per_file: str | Iterable[str] | None = None,
    dtype: Mapping[str, Any] | None = None,
) -> Rows:
    """Rows along the first axis of arrays, stacked. A batch is a copy, and has `file_index`.

    Args:
        fields: For each name a glob, a path, an array, or a list of those. A glob may lead on into
            HDF5 files, as "data.h5/*/pos" does. The fields' files pair in sorted order.
        preload: Data up to this size is loaded at the first batch, onto the GPU if it takes under a
            quarter of the free memory there. More is memory-mapped, or read chunk by chunk.
        ragged: Fields whose rows differ in length, such as atoms. They are joined end to end, and
            the batch gains `batch`, each item's sample, and `ptr`, where each sample starts.
        per_file: Fields with one value that all the rows of a file share; one array may serve all
            files. By default, those are scalars, and vectors with an item for each atom.
        dtype: A type for some fields, such as `{"pos": "float32"}`. The others keep theirs.
    """
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError("fields must name each array, as in {'pos': '*_coords.npy'}")
    budget = (
        2**62 * preload if isinstance(preload, bool) else parse_bytes(preload, "preload", zero=True)
    )
    ragged, declared, dtype = as_names(ragged), as_names(per_file), dtype or {}
    if not isinstance(dtype, Mapping):
        raise TypeError(f"dtype={dtype!r} must name its fields, as in {{'pos': 'float32'}}")
    if unknown := {*ragged, *declared, *dtype} - fields.keys():
        raise ValueError(f"there is no field {min(unknown)!r}, only {list(fields)}")
    if taken := fields.keys() & {*_RESERVED, *(("batch", "ptr") if ragged else ())}:
        raise ValueError(f"a field cannot be named {min(taken)!r}: the batch uses that name")
    matches = {name: _matches(where) for name, where in fields.items()}
    lead = max(matches, key=lambda name: len(matches[name]))
    if not matches[lead]:
        raise ValueError(f"{lead!r} has no arrays")
    arrays = {}
    for name, found in matches.items():
        keys = [[key for _, key in each] for each in (matches[lead], found)]
        shared = name in declared and len(found) == 1
        order = (
            [0] * len(keys[0]) if shared else patterns.pair(lead, keys[0], name, keys[1], "files")
        )
        opened = threads.map_lookups(open_array, [where for where, _ in found])
        arrays[name] = [opened[i] for i in order]
    constant = _constants(arrays, ragged) if per_file is None else set(declared)
    built = {
        n: Field(n, a, n in constant, n in ragged, as_dtype(dtype.get(n)))
        for n, a in arrays.items()
    }
    return Rows(built, _row_counts(built), budget)


def _row_counts(fields: dict[str, Field]) -> np.ndarray:
    """The rows in each file. The fields must agree on them, and ragged ones on their lengths."""
    counts = {
        name: np.array([array.shape[0] if array.ndim else -1 for array in field.arrays])
        for name, field in fields.items()
        if not field.constant
    }
    if not counts:
        raise ValueError(f"all of {list(fields)} are the same for a whole file: one needs rows")
    widths = {name: field.widths for name, field in fields.items() if field.ragged}
    advice = ". Name a field that a whole file shares in per_file="
    for numbers, what, remedy in ((counts, "rows", advice), (widths, "items in a row", "")):
        for (lead, ours), (name, theirs) in zip(
            numbers.items(), list(numbers.items())[1:], strict=False
        ):
            for file in np.flatnonzero(ours != theirs)[:1]:
                raise ValueError(
                    f"{lead!r} has {ours[file]} {what} in {fields[lead].arrays[file].name}, but "
                    f"{name!r} has {theirs[file]} in {fields[name].arrays[file].name}{remedy}"
                )
    return next(iter(counts.values()))
