"""Stored normalization statistics: VisCy's in a store's attributes, and ours in a side file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.zarr.nodes import read_json, read_node
from gpuload.storage import paths
from gpuload.storage.location import LocalPath, Location

FILE_VERSION = 1
SCOPES = {
    "dataset": "dataset_statistics",
    "image": "fov_statistics",
    "fov": "fov_statistics",
    "timepoint": "timepoint_statistics",
}
_PLATE_DEPTH = 3  # above a field of view: its well, its row, the plate


def within(path: str, array: Array) -> str:
    """Which level or label of an image an array is. It is empty for a bare array."""
    return array.name.removeprefix(path).replace(os.sep, "/").strip("/")


def default_file(where: Any) -> str | None:
    """Where the side file of a local store lies, unless another place is named."""
    if not isinstance(where, str | os.PathLike) or paths.is_url(where):
        return None
    path = paths.local_path(where)
    return f"{path}.stats.json" if os.path.exists(path) else None


class SideFile:
    """What `gl.stats` wrote."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        location = LocalPath(paths.local_path(path))
        content = read_json(location)
        if content is None:
            raise paths.missing(location)
        self.name, self._content = location.name, content
        if not {"version", "dataset", "images"} <= content.keys():
            raise ReadError(f"{self.name} is not a file that `gpuload stats` wrote")
        if content["version"] != FILE_VERSION:
            raise ReadError(
                f"{self.name} has version {content['version']}, but this gpuload reads only "
                f"{FILE_VERSION}: upgrade gpuload"
            )

    def of(self, path: str, array: Array) -> dict[str, Any]:
        """An image's statistics, in VisCy's layout. Its name in the file is the end of its path."""
        parts, known = path.replace(os.sep, "/").split("/"), self._content["images"]
        endings = ("/".join(parts[i:]) for i in range(len(parts)))
        entry = next((known[ending] for ending in endings if ending in known), None)
        if entry is None:
            return {name: {SCOPES["dataset"]: v} for name, v in self._content["dataset"].items()}
        if (entry["array"], entry["shape"]) != (within(path, array), list(array.shape)):
            raise ValueError(
                f"{self.name} describes {path}/{entry['array']} of shape {entry['shape']}, and not "
                f"{array.name} of shape {list(array.shape)}: run `gpuload stats` again for this one"
            )
        return {
            name: own | {SCOPES["dataset"]: self._content["dataset"][name]}
            for name, own in entry["channels"].items()
        }


def in_store(group: Location, scope: str) -> dict[str, Any]:
    """The `normalization` attribute of an image or, for the dataset's, of its plate."""
    place: Location | None = group
    for _ in range(1 + _PLATE_DEPTH * (scope == "dataset")):
        node = place and read_node(place)
        found = node.attributes.get("normalization") if node else None
        if isinstance(found, dict) and any(SCOPES[scope] in each for each in found.values()):
            return found
        place = place and place.parent()
    return {}


def tabulate(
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
        by_channel.append(
            {int(t): v for t, v in found.items()} if scope == "timepoint" else {0: found}
        )
    if names is None:
        every = [values for each in by_channel for values in each.values()]
        names = [
            n for n in every[0] if all(isinstance(v.get(n, ""), int | float | None) for v in every)
        ]
    table = np.full((max(map(max, by_channel)) + 1, len(names), len(channels)), np.nan, np.float32)
    for c, each in enumerate(by_channel):
        for t, values in each.items():
            table[t, :, c] = [values.get(name) for name in names]
    return tuple(names), table
