"""Find the image that each row of a table names."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from gpuload.common.options import as_names, suggestion
from gpuload.sources.images.paths import ImagePaths
from gpuload.storage import pairing
from gpuload.tables.column import joint_groups
from gpuload.tables.table import Table

# The columns that are tried, in this order. Several are joined as a path.
_USUAL = (
    *(("store_path", "well", "fov"), ("store_path", "fov_name"), ("store_path", "fov")),
    *[(name,) for name in ("image", "image_name", "image_id", "image_path", "fov_name")],
    ("well", "fov"),
    *[(name,) for name in ("fov", "slide", "slide_id", "path", "file", "filename", "image_index")],
    ("ID",),
)
_UNKNOWN, _AMBIGUOUS = -1, -2  # in place of an image's number
_NAMES_SHOWN = 4
_NUMBER = re.compile(r"\d+(\.\d+)?")


def usual_columns(table: Table) -> list[str]:
    """The columns that name the image by convention. In a table of tracks, `id` is the cell's."""
    usual = _USUAL[:-1] if table.find("track_id") else _USUAL
    candidates = ([table.find(name) or "" for name in names] for names in usual)
    return next(filter(all, candidates), [])


def image_columns(table: Table, images: ImagePaths, given: str | Sequence[str] | None) -> list[str]:
    """The columns that name the image. None are needed where there is only one."""
    found = usual_columns(table) if given is None else list(as_names(given))
    if given is None and found and found[0].casefold() == "id" and len(images) == 1:
        is_numeric = table.column(found[0]).labels is None
        if is_numeric and (match(table, images, found)[0] < 0).all():
            return []  # beside one slide, a numeric ID may be anything
    if not found and len(images) > 1:
        raise ValueError(
            f"there are {len(images):,} images, and no column that is known to name them: pass "
            f"image= with one of {table.names}"
        )
    return found


def image_numbers(table: Table, images: ImagePaths, columns: Sequence[str]) -> np.ndarray:
    """Each row's position in `images`. The columns hold names or, in `image_index`, positions."""
    if not columns:
        return np.zeros(len(table), np.int32)
    nameless = not any(images.paths) and table.column(columns[0]).labels is None
    if nameless or table.find(columns[0]) == table.find("image_index"):
        given = table.numbers(columns[0])
        if (bad := np.flatnonzero((given < 0) | (given >= len(images)) | (given % 1 != 0))).size:
            raise ValueError(
                f"{table.describe(bad[0])} has {columns[0]}={given[bad[0]]}, but the images are "
                f"numbered from 0 to {len(images) - 1}"
            )
        return given.astype(np.int32)
    numbers, groups, texts = match(table, images, columns)
    if (bad := np.flatnonzero(numbers < 0)).size:
        text = texts[groups[bad[0]]]
        row = table.describe(bad[0]) + table.others(bad)
        if not text:
            raise ValueError(f"{row} names no image: its {' or '.join(columns)} is empty")
        if numbers[bad[0]] == _AMBIGUOUS:
            raise ValueError(
                f"{row} names {text!r}, which fits several images: list each image once, and give "
                "more of its path, or several columns as in image=['plate', 'fov']"
            )
        known = images.endings()
        raise ValueError(
            f"{row} names the image {text!r} in {'/'.join(columns)}, which is unknown"
            f"{suggestion(text, known)}. There are {len(images):,}, such as "
            f"{known[:_NAMES_SHOWN]}; to give their positions, call the column image_index"
        )
    return numbers


def match(
    table: Table, images: ImagePaths, columns: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each row's image, below 0 for none; each row's group; and what each group calls its image."""
    parts = [table.text(name) for name in columns]
    groups = joint_groups(parts, len(table))
    first = np.unique(groups, return_index=True)[1]
    spelled = zip(*[part.take(first) for part in parts], strict=True)
    texts = ["" if None in each else "/".join(map(str, each)) for each in spelled]
    exact: dict[str, int] = {}
    caseless: dict[str, int] = {}
    for number, (path, key) in enumerate(zip(images.paths, images.keys, strict=True)):
        for alias in {*_aliases(path or ""), _normalize(key or "")} - {""}:
            for known, name in ((exact, alias), (caseless, alias.casefold())):
                known[name] = number if known.get(name, number) == number else _AMBIGUOUS

    # As a last resort, "case_1" names "case_1_0000.tif" if all the files end alike.
    stems = pairing.without_shared_ending([_normalize(path or "") for path in images.paths])
    shortened: dict[str, int] = {}
    for number, stem in enumerate(stems):
        for alias in _endings(stem):
            shortened[alias] = number if shortened.get(alias, number) == number else _AMBIGUOUS

    def look_up(text: str) -> int:
        forms = (text, text.removesuffix(".0"), os.path.abspath(os.path.expanduser(text)))
        for form in map(_normalize, forms if text else ()):
            if (number := exact.get(form, caseless.get(form.casefold()))) is not None:
                return number
        return shortened.get(_normalize(text), _UNKNOWN) if text else _UNKNOWN

    if table.column(columns[-1]).labels is None:
        _check_spelling(columns[-1], texts, exact)
    return np.array([*map(look_up, texts)], np.int32)[groups], groups, texts


def _check_spelling(column: str, texts: list[str], known: dict[str, int]) -> None:
    """A column of numbers cannot tell the image 1.10 from 1.1, or 007 from 7."""
    named = {float(text): text for text in texts if _NUMBER.fullmatch(text) and text in known}
    spelled = set(texts)
    for name in filter(_NUMBER.fullmatch, known):
        text = named.get(float(name), name)
        if name not in spelled and known[text] != known[name]:
            warnings.warn(
                f"the column {column!r} holds numbers, so {text} could name the image {text!r} or "
                f"{name!r}. It is paired with {text!r}: store the names as text",
                stacklevel=1,
            )
            return


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _normalize(text: str) -> str:
    parts = unicodedata.normalize("NFC", text).replace("\\", "/").split("/")
    return "/".join(part.strip() for part in parts if part.strip() not in ("", "."))


def _aliases(path: str) -> Iterator[str]:
    """Each ending of a path, with and without extensions such as ".ome.zarr"."""
    *folders, name = _normalize(path).split("/")
    stem, extension = os.path.splitext(name)
    bare = (
        [stem, stem.removesuffix(".ome").removesuffix(".nii")]
        if not extension[1:].isdigit()
        else []
    )
    for start in range(len(folders) + 1):
        for ending in (name, *bare):
            yield "/".join([*folders[start:], ending])
