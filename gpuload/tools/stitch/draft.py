"""A zarr store that no reader can open until it is complete."""

import posixpath
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import LocalStore, MemoryStore, StorePath


class Draft:
    """Chunks go to `folder` at once, and the metadata waits in memory. The root's name is ""."""

    def __init__(self, folder: Path, version: Any = 3) -> None:
        self.folder, self.version = folder, version
        self._metadata: dict[str, dict[str, Any]] = {}  # by node, and then by file

    def create_array(self, name: str, **options: Any) -> Any:
        place = StorePath(LocalStore(self.folder), name)
        described = zarr.create_array(self._node(place.path), zarr_format=self.version, **options)
        return zarr.Array(zarr.AsyncArray(described.metadata, place))

    def create_group(self, name: str, attributes: dict[str, Any] | None = None) -> None:
        zarr.create_group(self._node(name), zarr_format=self.version, attributes=attributes)

    def _node(self, name: str) -> MemoryStore:
        """An empty store for a node's metadata. The groups above it are made if need be."""
        if name and (parent := posixpath.dirname(name)) not in self._metadata:
            self.create_group(parent)
        self._metadata[name] = {}
        return MemoryStore(self._metadata[name])

    def complete(self) -> None:
        """Write the metadata, a group's after that of its members."""
        for name in sorted(self._metadata, reverse=True):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            for file, content in self._metadata[name].items():
                (self.folder / name / file).write_bytes(content.to_bytes())
