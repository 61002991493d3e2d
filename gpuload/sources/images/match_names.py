"""Find the image that each row of a table names."""

import decimal
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from gpuload.common.options import as_names, suggestion
from gpuload.sources.images.paths import ImagePaths
from gpuload.storage import pairing
from gpuload.storage.paths import without_secrets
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
        if is_numeric and (ImageNames(images).match(table, found)[0] < 0).all():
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
    names = ImageNames(images)
    numbers, groups, texts = names.match(table, columns)
    names.check_spelling(table, columns[-1], texts)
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


class ImageNames:
    """Every name by which a table may call the images of a collection."""

    def __init__(self, images: ImagePaths) -> None:
        self._exact: dict[str, int] = {}
        self._caseless: dict[str, int] = {}
        for number, (path, key) in enumerate(zip(images.paths, images.keys, strict=True)):
            for alias in {*_aliases(path or ""), _normalize(key or "")} - {""}:
                _add(self._exact, alias, number)
                _add(self._caseless, alias.casefold(), number)

        # As a last resort, "case_1" names "case_1_0000.tif" if all the files end alike.
        stems = pairing.without_shared_ending([_normalize(path or "") for path in images.paths])
        self._shortened: dict[str, int] = {}
        for number, stem in enumerate(stems):
            for alias in _endings(stem):
                _add(self._shortened, alias, number)

    def match(
        self, table: Table, columns: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Each row's image, below 0 for none; each row's group; and each group's text."""
        parts = [table.text(name) for name in columns]
        groups = joint_groups(parts, len(table))
        first = np.unique(groups, return_index=True)[1]
        spelled = zip(*[part.take(first) for part in parts], strict=True)
        texts = ["" if None in each else "/".join(map(str, each)) for each in spelled]
        texts = [without_secrets(text) if ":/" in text else text for text in texts]
        return np.array([*map(self._look_up, texts)], np.int32)[groups], groups, texts

    def _look_up(self, text: str) -> int:
        forms = (text, text.removesuffix(".0"), os.path.abspath(os.path.expanduser(text)))
        for form in map(_normalize, forms if text else ()):
            if (number := self._exact.get(form, self._caseless.get(form.casefold()))) is not None:
                return number
        return self._shortened.get(_normalize(text), _UNKNOWN) if text else _UNKNOWN

    def check_spelling(self, table: Table, column: str, texts: list[str]) -> None:
        """A column of numbers cannot tell the image 1.10 from 1.1, or 007 from 7."""
        if table.column(column).labels is not None:
            return
        known = self._shortened | self._exact
        spelled = {text.removesuffix(".0") for text in texts}
        named = {_by_value(text): text for text in spelled & known.keys()}
        for name in sorted(known.keys() - spelled):
            text = named.get(_by_value(name), name)
            if known[text] != known[name]:
                raise ValueError(
                    f"the column {column!r} holds numbers, so {text} could name the image {text!r} "
                    f"or {name!r}: write the names as the files do, and pass "
                    f"gl.table(text={column!r})"
                )


def _add(known: dict[str, int], name: str, number: int) -> None:
    known[name] = number if known.get(name, number) == number else _AMBIGUOUS


def _by_value(name: str) -> tuple[str, decimal.Decimal | str]:
    """A name's folder, and its last part as a number if it is one."""
    folder, _, last = name.rpartition("/")
    return folder, decimal.Decimal(last) if _NUMBER.fullmatch(last) else last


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
