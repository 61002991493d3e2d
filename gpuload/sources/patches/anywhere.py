"""`gl.anywhere` and `gl.foreground`: places that are drawn from the samples' keys."""

import copy
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import check_fraction, check_int
from gpuload.runtime import turns
from gpuload.runtime.lru import Lru
from gpuload.sources.patches.aligned import Scene
from gpuload.sources.patches.foreground_mask import Mask, Test
from gpuload.sources.patches.placement import Placement, Places, Spots
from gpuload.tables.column import Column

_ATTEMPTS = 1000  # for one patch with enough foreground
_VOXELS_KEPT = 1 << 15  # of each image's foreground
_VOXEL_CACHE_BYTES = 512 << 20
_CELL, _POSITION, _AGAIN, _VOXEL = range(4)  # folded into keys


class Drawn(Places):
    """Anywhere in the images of `pool`."""

    def is_settled(self) -> bool:
        return False

    def __init__(self, scene: Scene, text: str, count: int, seed: int | None) -> None:
        self.scene, self._text, self._count, self._seed = scene, text, count, seed
        self.pool = np.arange(len(scene))
        self.mask: Mask | None = None
        self.share = 0.0

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        part = f", {self._count:,} of them in {len(self.pool):,} images"
        return self._text + part * (len(self.pool) < len(self.scene))

    def identity(self) -> Any:
        mask = self.mask and self.mask.identity
        return {"seed": self._seed, "images": digest(self.pool), "mask": mask, "share": self.share}

    def among(self, kept: np.ndarray) -> "Drawn":
        """The same in some of its images, with their share of the patches."""
        result = copy.copy(self)
        result.pool, result._count = self.pool[kept], max(round(self._count * kept.mean()), 1)
        return result

    def column(self, name: str) -> Column:
        raise ValueError(f"{self} has no column {name!r}: its patches are drawn anew in each epoch")

    def place(self, indices: np.ndarray, keys: np.ndarray) -> Spots:
        if self._seed is not None:
            keys = random.fold(random.key_of(self._seed), indices)
        spots = self._uniform(keys)
        if self.mask is not None:
            self._improve(self.mask, spots, indices, keys)
        return spots

    def _uniform(self, keys: np.ndarray) -> Spots:
        """A key's leading bits choose the image and the chunk, and all of it the place in there.

        So each place is equally likely, and a sampler can still keep samples near each other.
        """
        shared = random.leading(keys)
        image = self.pool[random.below(shared, len(self.pool))]
        first, last = self.scene.limits(image)
        chunks, middle = self.scene.chunks(image), self.scene.extent // 2
        axes = np.arange(first.shape[1])
        cell_keys = random.fold(random.fold(shared, _CELL)[:, None], axes)
        anchor = first + random.below(cell_keys, last - first + 1)
        cell = anchor - (anchor + middle) % chunks
        low, high = np.maximum(cell, first), np.minimum(cell + chunks, last + 1)
        own_keys = random.fold(random.fold(keys, _POSITION)[:, None], axes)
        return Spots(image, low + random.below(own_keys, high - low))

    def _improve(self, mask: Mask, spots: Spots, indices: np.ndarray, keys: np.ndarray) -> None:
        """Draw again until each patch has enough foreground."""
        rows, best = np.arange(len(keys)), 0.0
        for attempt in range(_ATTEMPTS):
            shares = mask.shares(spots.image[rows].tolist(), spots.corner[rows])
            poor = (shares < self.share) | (shares == 0)
            rows, best = rows[poor], max(best, shares[poor].max(initial=0))
            if not len(rows):
                return
            again = self._uniform(random.fold(random.fold(keys[rows], _AGAIN), attempt))
            spots.image[rows], spots.corner[rows] = again.image, again.corner
        raise ValueError(
            f"none of {_ATTEMPTS} patches had min_share={self.share} of foreground (the best had "
            f"{best:.2g}): lower it, or use gl.foreground or gl.grid(mask=)"
        )


class _Foreground(Drawn):
    def __init__(self, scene: Scene, text: str, count: int, seed: int | None) -> None:
        super().__init__(scene, text, count, seed)
        self._voxels = Lru(_VOXEL_CACHE_BYTES)

    def identity(self) -> Any:
        return super().identity() | {"centred": True}

    def _improve(self, mask: Mask, spots: Spots, indices: np.ndarray, keys: np.ndarray) -> None:
        """Centre evenly spaced samples, so that every epoch has exactly the share."""
        wanted = round(self.share * len(self))
        rows = [r for r, i in enumerate(indices.tolist()) if i * wanted % len(self) < wanted]
        voxel_keys = random.fold(keys, _VOXEL)
        draws = random.fold(voxel_keys[:, None], np.arange(len(self.scene.axes) + 1))
        for row in rows:
            number, voxels = self._find(mask, int(spots.image[row]), voxel_keys[row : row + 1])
            own, full = mask.lengths(number)
            at = np.array(
                np.unravel_index(voxels[random.below(draws[row, :1], len(voxels))[0]], own)
            )
            # The voxels of the image under this one of the mask.
            low, high = at * full // own, -(-(at + 1) * full // own)
            centre = low + random.below(draws[row, 1:], high - low)
            first, last = self.scene.limits(np.array([number]))
            spots.image[row] = number
            spots.corner[row] = np.clip(centre - self.scene.extent // 2, first[0], last[0])

    def _find(self, mask: Mask, number: int, key: np.ndarray) -> tuple[int, np.ndarray]:
        """This image's foreground or, if it has none, that of another, each equally likely."""
        if len(voxels := self._sample(mask, number)):
            return number, voxels
        for other in self.pool[random.fold(random.fold(key, _AGAIN), self.pool).argsort()].tolist():
            if len(voxels := self._sample(mask, other)):
                return other, voxels
        raise ValueError(f"{self} found no foreground in any of {len(self.pool):,} images")

    def _sample(self, mask: Mask, number: int) -> np.ndarray:
        """Flat positions of foreground: all, or as many as are kept, each equally likely."""
        if self._voxels.get(number) is None:
            turns.await_turn()  # an earlier batch may be scanning this very mask
        if (voxels := self._voxels.get(number)) is not None:
            return voxels
        voxels, rate, own = np.empty(0, np.int64), 1.0, mask.lengths(number)[0]
        for step, (low, found) in enumerate(mask.scan(number)):
            present = np.flatnonzero(found)
            keys = random.fold(random.fold(random.key_of(number), step), np.arange(3))[:, None]
            fitting = min(rate, _VOXELS_KEPT / max(len(voxels) / rate + len(present), 1))
            if fitting < 1:
                kept = random.fraction(random.fold(keys[0], voxels)) < fitting / rate
                count = int(len(present) * fitting + random.fraction(keys[1])[0])
                picks = random.below(random.fold(keys[2], np.arange(count)), max(len(present), 1))
                voxels, present, rate = voxels[kept], present[picks], fitting
            places = np.array(np.unravel_index(present, found.shape)) + low[:, None]
            voxels = np.append(voxels, np.ravel_multi_index(tuple(places), own))
        self._voxels.put(number, voxels, voxels.nbytes)
        return voxels


def _placement(
    kind: type[Drawn], text: str, n: int, seed: int | None, mask: Any, share: float, test: Any
) -> Placement:
    count = check_int("n", n)
    text += ")" if seed is None else f", fixed=True, seed={seed})"

    def bind(scene: Scene) -> Places:
        places = kind(scene, text, count, seed)
        places.mask, places.share = None if mask is None else Mask(scene, mask, test), share
        return places

    return Placement(text, bind)


def anywhere(
    n: int,
    fixed: bool = False,
    *,
    seed: int = 0,
    mask: Any = None,
    min_share: float = 0.0,
    test: Test | None = None,
) -> Placement:
    """`n` patches an epoch, each from an equally likely image and a uniformly drawn position.

    Args:
        fixed: Take the same patches in every epoch and under any loader, as for validation.
        seed: Chooses those fixed patches.
        mask, min_share, test: As in `gl.grid`. A patch with too little foreground is drawn again.
    """
    if mask is None and (min_share or test):
        raise ValueError("min_share and test need mask=")
    text = f"anywhere({n}" + f", min_share={min_share}" * (mask is not None)
    share = check_fraction("min_share", min_share)
    return _placement(Drawn, text, n, int(seed) if fixed else None, mask, share, test)


def foreground(
    field: Any,
    n: int,
    share: float = 1 / 3,
    *,
    fixed: bool = False,
    seed: int = 0,
    test: Test | None = None,
) -> Placement:
    """`n` patches an epoch, of which exactly `share` are centred on a non-zero voxel of `field`.

    Those move inward at a border, and come from the images that have such a voxel. The others lie
    anywhere. A mask is scanned when it is first needed, and about 32,000 of its voxels are kept.

    Args:
        field: The name of a field, or a mask as in `gl.grid`.
        fixed, seed: As in `gl.anywhere`.
        test: As in `gl.grid`, such as `lambda labels: labels == 2` for one class.
    """
    if field is None:
        raise TypeError("field must name the mask, as in gl.foreground('mask', 1000)")
    text = f"foreground({field if isinstance(field, str) else 'a mask'!r}, {n}, share={share:.3g}"
    exact = check_fraction("share", share)
    return _placement(_Foreground, text, n, int(seed) if fixed else None, field, exact, test)
