"""Stored normalization statistics: VisCy's in a store's attributes, and ours in a side file."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.zarr.nodes import read_json, read_node
from gpuload.reading.read import read
from gpuload.sources.core.details import hash_values
from gpuload.sources.images.image import Image
from gpuload.storage import paths
from gpuload.storage.location import LocalPath, Location

FILE_VERSION = 1
Scope = Literal["dataset", "image", "fov", "timepoint"]
SCOPES = {
    "dataset": "dataset_statistics",
    "image": "fov_statistics",
    "fov": "fov_statistics",
    "timepoint": "timepoint_statistics",
}
_PLATE_DEPTH = 3  # above a field of view: its well, its row, the plate
# Statistics files hold hashes of these windows, so neither number may change.
_PROBE_LENGTH = 128
_PROBE_SIXTHS = (1, 3, 5)  # where the windows' centres lie, along each axis


def within(path: str, array: Array) -> str:
    """Which level or label of an image an array is. It is empty for a bare array."""
    return array.name.removeprefix(path).replace(os.sep, "/").strip("/")


def default_file(where: Any) -> str | None:
    """Where the side file of a local store lies, unless another place is named."""
    if not isinstance(where, str | os.PathLike) or paths.is_url(where):
        return None
    path = paths.local_path(where)
    return f"{path}.stats.json" if os.path.exists(path) else None


def evidence(path: str, image: Image, file: str) -> dict[str, Any]:
    """What the statistics file `file` records of an image, to tell later whether it has changed."""
    probes = dict(zip(image.channel_keys, _probe(image, image.channels), strict=True))
    return {"place": _place(path, file), "stamp": _stamp(image.array), "probes": probes}


def _place(path: str, file: str) -> str:
    """It stays the same when an image and its statistics file move together."""
    if not paths.is_url(path) and os.path.splitdrive(path)[0] == os.path.splitdrive(file)[0]:
        path = os.path.relpath(path, os.path.dirname(file)).replace(os.sep, "/")
    return digest(paths.without_secrets(path))


def _stamp(array: Array) -> str | None:
    """The version of a local file that can only be decoded whole, where a probe is slow."""
    extent = LocalPath(array.name).find() if array.one_stream and not array.remote else None
    version = extent and extent.file.version
    return None if version is None else digest(version)


def _probe(image: Image, channels: Sequence[int]) -> list[str]:
    """For each of these channels, a hash of three small windows along the array's diagonal."""
    shape = np.array(image.array.shape, np.int64)
    is_channel = np.array([axis == "c" for axis in image.axes], bool)
    plane = np.flatnonzero(~is_channel)[-2:]
    size = np.ones_like(shape)
    size[plane] = np.minimum(shape[plane], _PROBE_LENGTH)
    corners = np.clip(np.outer(_PROBE_SIXTHS, shape) // 6 - size // 2, 0, shape - size)
    origins = np.concatenate([np.where(is_channel, channel, corners) for channel in channels])
    array = copy.copy(image.array)  # a chunk that a probe misses is not the user's concern
    values = read(array, origins, size.tolist(), "cpu", missing="fill").numpy()
    return [hash_values(each) for each in np.split(values, len(channels))]


class SideFile:
    """A statistics file that `gl.stats` wrote."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        location = LocalPath(paths.local_path(path))
        content = read_json(location)
        if content is None:
            raise location.not_found()
        self.name = location.name
        self._content = content
        if not {"version", "dataset", "images"} <= content.keys():
            raise ReadError(f"{self.name} is not a file that `gpuload stats` wrote")
        if content["version"] != FILE_VERSION:
            raise ReadError(
                f"{self.name} has version {content['version']}, but this gpuload reads only "
                f"{FILE_VERSION}: upgrade gpuload"
            )

    def of(self, path: str, image: Image, scope: str) -> dict[str, Any]:
        """An image's statistics, in VisCy's layout. Its name in the file is the end of its path."""
        array = image.array
        dataset, images = self._content["dataset"], self._content["images"]
        channels = {name: {SCOPES["dataset"]: values} for name, values in dataset.items()}
        parts = path.replace(os.sep, "/").split("/")
        endings = ("/".join(parts[i:]) for i in range(len(parts)))
        if (entry := next((images[each] for each in endings if each in images), None)) is None:
            return channels
        if (entry["array"], entry["shape"]) != (within(path, array), list(array.shape)):
            raise ValueError(
                f"{self.name} describes {path}/{entry['array']} of shape {entry['shape']}, and not "
                f"{array.name} of shape {list(array.shape)}: run `gpuload stats` again for this one"
            )
        # Test images may borrow the dataset's statistics, even if they have the same names.
        is_own = scope != "dataset" or entry.get("place") == _place(path, self.name)
        if is_own and _has_changed(image, entry):
            raise ValueError(
                f"{array.name} has changed since {self.name} was computed, or is another image of "
                "that name: run `gpuload stats --overwrite` again"
            )
        return {name: own | channels[name] for name, own in entry["channels"].items()}


def _has_changed(image: Image, entry: Mapping[str, Any]) -> bool:
    recorded = entry.get("probes", {})  # an older file has none
    numbers = {
        k: n for k, n in zip(image.channel_keys, image.channels, strict=True) if k in recorded
    }
    if not numbers or (entry["stamp"] and entry["stamp"] == _stamp(image.array)):
        return False
    return _probe(image, list(numbers.values())) != [recorded[key] for key in numbers]


def in_store(group: Location | None, array: Array, scope: str) -> dict[str, Any]:
    """The `normalization` attribute of a bare array, an image or, for the dataset, its plate."""
    if group is None:
        return array.attrs.get("normalization", {})
    for _ in range(1 + _PLATE_DEPTH if scope == "dataset" else 1):
        node = group and read_node(group)
        found = node.attributes.get("normalization") if node else None
        if isinstance(found, dict) and any(SCOPES[scope] in each for each in found.values()):
            return found
        group = group and group.parent()
    return {}


def as_array(
    stored: Mapping[str, Any],
    scope: str,
    channels: Sequence[str],
    names: Sequence[str] | None,
    where: str,
) -> tuple[tuple[str, ...], np.ndarray]:
    """The statistics' names, and their values: (timepoints or 1, names, channels), NaN if absent.

    Without `names`, they are those that every channel has.
    """
    by_channel = []
    for channel in channels:
        found = (stored.get(channel) or {}).get(SCOPES[scope])
        if not found:
            has = {name: sorted(each) for name, each in stored.items()}
            raise ValueError(
                f"{where} has no {SCOPES[scope]} for the channel {channel!r} (it has "
                f"{has or 'none'}): compute them with `gpuload stats`, and if it is not beside the "
                "store, pass its file as statistics_file="
            )
        by_time = found if scope == "timepoint" else {0: found}
        by_channel.append({int(t): values for t, values in by_time.items()})
    if names is None:
        every = [values for by_time in by_channel for values in by_time.values()]
        number = int | float | None
        names = [n for n in every[0] if all(isinstance(v.get(n, ""), number) for v in every)]
    timepoints = max(map(max, by_channel)) + 1
    result = np.full((timepoints, len(names), len(channels)), np.nan, np.float32)
    for c, by_time in enumerate(by_channel):
        for t, values in by_time.items():
            result[t, :, c] = [values.get(name) for name in names]
    return tuple(names), result
