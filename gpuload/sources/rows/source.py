"""`gl.rows`: samples along the first axis of arrays, in one file or in many."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.common.fingerprint import digest
from gpuload.common.options import DTypeLike, as_dtype, as_names, format_bytes, parse_bytes
from gpuload.common.segments import starts
from gpuload.formats.array import Array
from gpuload.formats.open import ArrayLike, datasets_in, open_array
from gpuload.reading.reader import Reader
from gpuload.reading.routes import Route
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda
from gpuload.sources.core.batch import Entries, Ragged, ragged_layout
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.details import Details, describe_array, evenly_spaced, hash_values
from gpuload.sources.core.unread import UnreadPatches
from gpuload.sources.rows.fields import Field, upload
from gpuload.storage import pairing, paths, patterns
from gpuload.tables.column import Column

_RESERVED = ("index", "file_index", "source_index")
_ROWS_PROBED = 16  # for a saved state
_GPU_FRACTION = 0.25  # of the free memory, since the model has yet to take its own
_ON_HOST = Route("host", "the rows are preloaded in host memory")
_ON_GPU = Route("resident", "the rows are preloaded on the GPU")


class _Preloaded(NamedTuple):
    version: int | None  # of the field, before it was read
    items: Any


class Rows(BuiltinSource):
    """See `gl.rows`."""

    def __init__(
        self, fields: dict[str, Field], counts: np.ndarray, budget: int, listed: bool
    ) -> None:
        self._listed = listed  # the files are in the order of a list, and not of a glob
        self._fields = fields
        self._counts = counts  # the rows in each file
        self._starts = starts(counts)
        self._length = int(counts.sum())
        self._nbytes = sum(field.nbytes for field in fields.values())
        self._preloading = self._nbytes <= budget
        self._row_lengths = next((f.row_lengths for f in fields.values() if f.ragged), None)
        self._preloaded: dict[tuple[str, Cuda | None], _Preloaded] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_preloaded": {}}

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        kept = "preloaded" if self._preloading else "read as needed"
        size = f"{format_bytes(self._nbytes)}, {kept}"
        lines = [f"{len(self):,} rows in {len(self._counts):,} files ({size})"]
        for name, field in self._fields.items():
            shape = ("ragged", *field.item_shape) if field.ragged else field.item_shape
            note = ", one for each file" if field.per_file else ""
            lines.append(f"    {name}: {field.dtype} {shape}{note}")
        return "\n".join(lines)

    def identity(self) -> dict[str, Any]:
        fields = {
            name: digest([os.path.basename(a.name) for a in field.arrays], field.row_lengths)
            for name, field in self._fields.items()
        }
        return {"kind": "rows", "counts": digest(self._counts), "fields": fields}

    def _details(self) -> Details:
        fields = [self._fields[name] for name in sorted(self._fields)]
        return {
            "arrays": lambda: [
                (field.dtype.name, field.per_file, field.ragged, *map(describe_array, field.arrays))
                for field in fields
            ],
            "rows": lambda: [self._probe_rows(field) for field in fields],
        }

    def _probe_rows(self, field: Field) -> str | None:
        if any(array.runs_user_code for array in field.arrays):
            return None
        files, rows = self._locate(evenly_spaced(len(self), _ROWS_PROBED))
        return hash_values(field.fetch(files, rows, Reader(None)))

    @property
    def _reads_storage(self) -> bool:  # type: ignore[override]
        return not self._preloading and any(
            array.chunked or array.remote for f in self._fields.values() for array in f.arrays
        )

    def _refresh(self) -> None:
        """A field that may have changed is preloaded again."""
        if self._preloaded:
            versions = {name: field.version() for name, field in self._fields.items()}
            self._preloaded = {
                (name, gpu): kept
                for (name, gpu), kept in list(self._preloaded.items())
                if kept.version is not None and kept.version == versions[name]
            }

    def _preload(self, reader: Reader) -> dict[str, Any]:
        """Each field's items: on this GPU if they fit well, and otherwise on the host."""
        preloaded, gpu = self._preloaded, reader.gpu  # `_refresh` may replace the dict meanwhile
        if any((name, gpu) not in preloaded for name in self._fields):
            reader.turn.wait_for_earlier()  # which may be preloading them already
            lacking = {n: f for n, f in self._fields.items() if (n, gpu) not in preloaded}
            nbytes = sum(field.nbytes for field in lacking.values())
            fits = gpu is not None and nbytes <= _GPU_FRACTION * gpu.free_bytes()
            for name, field in lacking.items():
                if (kept := preloaded.get((name, None))) is None:
                    kept = _Preloaded(field.version(), field.preload(Reader(None)))
                if gpu is not None and fits:
                    with contextlib.suppress(torch.OutOfMemoryError):
                        kept = kept._replace(items=upload(kept.items, gpu))
                preloaded.setdefault((name, gpu), kept)
        return {name: preloaded[name, gpu].items for name in self._fields}

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's file, and its row in that file."""
        if len(self._counts) == 1:
            return np.zeros_like(indices), indices
        files = self._starts.searchsorted(indices, "right") - 1
        return files, indices - self._starts[files]

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        files, rows = self._locate(indices)
        gpu = reader.gpu
        if self._preloading:
            entries = {}
            for name, items in self._preload(reader).items():
                route = _ON_HOST
                if gpu and isinstance(items, torch.Tensor):
                    gpu.keep(items)
                    route = _ON_GPU
                entries[name] = self._fields[name].select(items, files, rows, gpu)
            reader.stats.add(route)
        else:
            entries = {name: each.fetch(files, rows, reader) for name, each in self._fields.items()}
        if self._row_lengths is not None:
            lengths = self._row_lengths[files]
            entries |= {n: Ragged(v, lengths) for n, v in entries.items() if self._fields[n].ragged}
            entries |= ragged_layout(lengths)
        entries["file_index"] = files
        return entries

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        fields = () if self._preloading else self._fields.values()
        return [each for field in fields for each in field.patches_to_read(*self._locate(indices))]

    def column(self, name: str) -> Column:
        files = np.repeat(np.arange(len(self._counts)), self._counts)
        if name == "file_index":
            return Column(files)
        scalar = {
            n: f for n, f in self._fields.items() if not f.ragged and set(f.item_shape) <= {1}
        }
        if name not in scalar:
            raise ValueError(
                f"gl.rows has no column {name!r}: those with one number in a row are "
                f"{['file_index', *scalar]}"
            )
        values = scalar[name].preload(Reader(None)).reshape(-1)
        return Column(values[files] if scalar[name].per_file else values)

    def _partition(self, by: tuple[str, ...]) -> Partition:
        """Listed files count in the order of their paths, as those of a glob do."""
        arrays = next(field.arrays for field in self._fields.values() if not field.per_file)
        names = [array.name if self._listed and array.anchor else "" for array in arrays]
        files = np.argsort(names, kind="stable").argsort().repeat(self._counts)
        if not by:
            return Partition([Column(files.argsort(kind="stable").argsort())])
        return Partition([Column(files) if n == "file_index" else self.column(n) for n in by])


def _find_arrays(where: Any) -> list[tuple[Any, str | None]]:
    """What each array is opened from, and what the wildcards matched."""
    if isinstance(where, list | tuple):
        return [(each, None) for item in where for each, _ in _find_arrays(item)]
    if not isinstance(where, str | os.PathLike) or paths.is_url(where):
        return [(where, None)]
    pattern = os.fspath(where).replace(os.sep, "/")
    if os.path.exists(paths.local_path(pattern)) or not patterns.is_pattern(pattern):
        return [(where, None)]
    if matches := patterns.expand(pattern):
        return [(match.path, match.key) for match in matches]
    # The end of the pattern may name arrays inside HDF5 or .npz files.
    outer, inner = pattern, ""
    while "/" in outer and not matches:
        outer, _, name = outer.rpartition("/")
        inner = f"{name}/{inner}".rstrip("/")
        matches = patterns.expand(outer or "/")
    inside: list[tuple[Any, str | None]] = []
    for file in (match for match in matches if os.path.isfile(match.path)):
        if (names := datasets_in(file.path)) is None:  # only HDF5 files are listed
            names = [inner]
        hits = filter(None, map(patterns.matcher(inner).fullmatch, names))
        inside += [(f"{file.path}/{hit[0]}", "/".join([file.key, *hit.groups()])) for hit in hits]
    if not inside:
        raise FileNotFoundError(f"no array matches {pattern!r}")
    return inside


def _listing(name: str, found: list[tuple[Any, str | None]]) -> pairing.Listing:
    files = [os.fspath(w) if isinstance(w, str | os.PathLike) else None for w, _ in found]
    return pairing.Listing(name, [key for _, key in found], files)


def _open_fields(fields: Mapping[str, Any], per_file: tuple[str, ...]) -> dict[str, list[Array]]:
    """Each field's arrays, paired with those of the field that has the most."""
    matches = {name: _find_arrays(where) for name, where in fields.items()}
    lead = max(matches, key=lambda name: len(matches[name]))
    if not matches[lead]:
        raise ValueError(f"{lead!r} has no arrays")
    listings = {name: _listing(name, found) for name, found in matches.items()}
    arrays = {}
    for name, found in matches.items():
        if name in per_file and len(found) == 1:  # one array serves all the files
            order: Iterable[int] = [0] * len(matches[lead])
        else:
            order = pairing.pair(listings[lead], listings[name], "files")
        opened = threads.map_lookups(open_array, [where for where, _ in found])
        arrays[name] = [opened[i] for i in order]
    return arrays


def _guess_per_file(arrays: dict[str, list[Array]], ragged: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that cannot have rows: scalars, and vectors with an item for each atom."""
    lead = max(arrays.values(), key=lambda each: each[0].ndim)
    names = []
    for name, field in arrays.items():
        pairs = list(zip(field, lead, strict=True))
        by_atom = all(a.ndim == 1 and b.ndim > 2 and a.shape[0] == b.shape[1] for a, b in pairs)
        by_row = all(a.shape[:1] == b.shape[:1] for a, b in pairs)
        lacks_row_axis = field[0].ndim <= (1 if name in ragged else 0)
        if lacks_row_axis or (by_atom and not by_row):
            names.append(name)
        elif by_atom:
            raise ValueError(
                f"{name!r} fits both the first and the second axis of {lead[0].name}: pass "
                f"per_file={[*names, name]} if all rows share it, as they do the atoms' types, or "
                f"per_file={names} if it has a value for each row"
            )
    return tuple(names)


def _row_counts(fields: dict[str, Field]) -> np.ndarray:
    """The rows in each file. The fields must agree on them, and ragged ones on their lengths."""
    counts = {
        name: np.array([array.shape[0] if array.ndim else -1 for array in field.arrays])
        for name, field in fields.items()
        if not field.per_file
    }
    if not counts:
        raise ValueError(f"all of {list(fields)} are the same for a whole file: one needs rows")
    lengths = {name: field.row_lengths for name, field in fields.items() if field.ragged}
    advice = ". Name a field that a whole file shares in per_file="
    for numbers, what, remedy in ((counts, "rows", advice), (lengths, "items in a row", "")):
        for a, b in itertools.pairwise(numbers):
            if (differing := np.flatnonzero(numbers[a] != numbers[b])).size:
                file = differing[0]
                raise ValueError(
                    f"{a!r} has {numbers[a][file]} {what} in {fields[a].arrays[file].name}, but "
                    f"{b!r} has {numbers[b][file]} in {fields[b].arrays[file].name}{remedy}"
                )
    return next(iter(counts.values()))


def rows(
    fields: Mapping[str, ArrayLike | Sequence[ArrayLike]],
    preload: int | str | bool = "1GB",
    ragged: str | Iterable[str] = (),
    *,
    per_file: str | Iterable[str] | None = None,
    dtype: Mapping[str, DTypeLike] | None = None,
) -> Rows:
    """Rows along the first axis of arrays, stacked. A batch is a copy, and has `file_index`.

    Args:
        fields: For each name a glob, a path, an array, or a list of those. A glob may continue
            inside HDF5 files, as "data.h5/*/pos" does. Globs pair by name, and lists in order.
        preload: Data up to this size is loaded at the first batch. It goes to the GPU if it takes
            under a quarter of the free memory there. Larger data is read as it is needed.
        ragged: Fields whose rows differ in length, such as atoms. They are concatenated. The batch
            gains `batch`, which is each item's sample, and `ptr`, where each sample starts.
        per_file: Fields with one value that all the rows of a file share. One array may serve all
            the files. By default, these are scalars, and vectors with an item for each atom.
        dtype: A dtype for some fields, such as `{"pos": "float32"}`. The others keep theirs.
    """
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError("fields must name each array, as in {'pos': '*_coords.npy'}")
    if isinstance(preload, bool):
        budget = 2**62 if preload else 0
    else:
        budget = parse_bytes(preload, "preload", zero=True)
    ragged = as_names(ragged)
    shared = as_names(per_file)
    dtypes = dtype or {}
    if not isinstance(dtypes, Mapping):
        raise TypeError(f"dtype={dtype!r} must name its fields, as in {{'pos': 'float32'}}")
    if unknown := {*ragged, *shared, *dtypes} - fields.keys():
        raise ValueError(f"there is no field {min(unknown)!r}, only {list(fields)}")
    if taken := fields.keys() & {*_RESERVED, *(("batch", "ptr") if ragged else ())}:
        raise ValueError(f"a field cannot be named {min(taken)!r}: the batch uses that name")
    arrays = _open_fields(fields, shared)
    if per_file is None:
        shared = _guess_per_file(arrays, ragged)
    built = {
        name: Field(name, each, name in shared, name in ragged, as_dtype(dtypes.get(name)))
        for name, each in arrays.items()
    }
    listed = any(isinstance(where, list | tuple) for where in fields.values())
    return Rows(built, _row_counts(built), budget, listed)
