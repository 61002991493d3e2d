"""The metadata that names an image's labels: its `labels` group, and consolidated copies above.

Jobs that write other labels edit the same files, so each edit holds a lock and is one rename.
"""

import collections
import contextlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from gpuload.tools.stitch.outputs import METADATA
from gpuload.tools.stitch.workspace import locked


def add_to_list(label: Path, version: int) -> None:
    label.parent.mkdir(exist_ok=True)
    if version == 2:
        with _edited(label.parent / ".zgroup") as group:
            group.setdefault("zarr_format", 2)
    with _edited(label.parent / ("zarr.json" if version == 3 else ".zattrs")) as listing:
        if version == 3:
            listing.update(zarr_format=3, node_type="group")
            listing = listing.setdefault("attributes", {}).setdefault("ome", {"version": "0.5"})
        listing["labels"] = list(dict.fromkeys([*listing.get("labels", ()), label.name]))


@contextlib.contextmanager
def left_out_of_copies(labels: Collection[Path]) -> Iterator[None]:
    """While labels are swapped, readers of a consolidated copy would take their chunks for 0."""
    within = collections.defaultdict(list)
    for label in labels:
        for group in _groups_around(label.parent):
            within[group].append(label)
    copies = [file for group in within for file in _copies_in(group)]
    for file in copies:
        with _entries(file) as entries:
            gone = tuple(f"{_key(label, file)}/" for label in within[file.parent])
            for key in [key for key in entries if f"{key}/".startswith(gone)]:
                del entries[key]
    yield
    for file in copies:
        with _entries(file) as entries:
            for label in within[file.parent]:
                _copy_into(entries, file, label)


def _groups_around(path: Path) -> list[Path]:
    """`path`, and the zarr groups that hold it, from the inside out."""
    found = [path]
    while any((found[-1].parent / name).exists() for name in METADATA) and found[-1].parent.name:
        found.append(found[-1].parent)
    return found


def _copies_in(group: Path) -> Iterator[Path]:
    if _read(group / "zarr.json").get("consolidated_metadata"):
        yield group / "zarr.json"
    if (group / ".zmetadata").exists():
        yield group / ".zmetadata"


def _key(path: Path, copy: Path) -> str:
    return path.relative_to(copy.parent).as_posix()


def _copy_into(entries: dict[str, Any], copy: Path, label: Path) -> None:
    """Add a label, its levels and the groups above. Zarr 3 keys them by folder, and 2 by file."""
    above = [each for each in label.parents if each.is_relative_to(copy.parent)]
    for node in (*above, label, *label.iterdir()):
        if copy.name == ".zmetadata":
            files = [node / name for name in (".zgroup", ".zarray", ".zattrs")]
            entries |= {_key(file, copy): _read(file) for file in files if file.exists()}
        elif node != copy.parent and (document := _read(node / "zarr.json")):
            document.pop("consolidated_metadata", None)
            entries[_key(node, copy)] = document


@contextlib.contextmanager
def _entries(copy: Path) -> Iterator[dict[str, Any]]:
    with _edited(copy) as document:
        owner = document.get("consolidated_metadata", document)
        yield owner["metadata"]
        # zarr-python needs the members of a group to follow one another.
        keys = sorted(owner["metadata"], key=lambda key: (key.count("/"), key))
        owner["metadata"] = {key: owner["metadata"][key] for key in keys}


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


@contextlib.contextmanager
def _edited(file: Path) -> Iterator[dict[str, Any]]:
    with locked(file):
        document = _read(file)
        yield document
        new = file.with_name(f".{file.name}.new")
        new.write_text(json.dumps(document, indent=2))
        os.replace(new, file)
