"""`gl.anywhere` and `gl.foreground`: places that are drawn from the samples' keys."""

import dataclasses
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import check_fraction, check_int
from gpuload.runtime.lru import Lru
from gpuload.runtime.turns import Turn
from gpuload.sources.core.details import Details
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.sources.patches.foreground_mask import ForegroundMask, ForegroundTest, MaskLike
from gpuload.sources.patches.placement import PatchCorners, Placement, Places
from gpuload.tables.column import Column

_ATTEMPTS = 1000  # to find one patch with enough foreground
_VOXELS_KEPT = 1 << 15  # of each image's foreground
_VOXEL_CACHE_BYTES = 512 << 20
_CHUNK, _POSITION, _RETRY, _VOXEL = range(4)  # folded into keys


@dataclasses.dataclass(eq=False, repr=False)
class RandomPlaces(Places):
    """Anywhere in the images of `pool`. With a mask, `fraction` of a patch must be foreground."""

    aligned: AlignedImages
    pool: np.ndarray = dataclasses.field()  # without the base class's default
    mask: ForegroundMask | None
    fraction: float
    _text: str
    _count: int
    _seed: int | None  # None unless the places are the same in every epoch
    _classes: np.ndarray | None = None  # of each image, if every sample keeps to one class

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        if len(self.pool) == len(self.aligned):
            return self._text
        return f"{self._text}, {self._count:,} of them in {len(self.pool):,} images"

    def identity(self) -> Any:
        images = digest(self.pool)
        mask = self.mask and self.mask.identity
        return {"seed": self._seed, "images": images, "mask": mask, "share": self.fraction}

    def details(self) -> Details:
        return {} if self.mask is None else {"masks": self.mask.images.describe}

    @property
    def runs_user_code(self) -> bool:
        return self.mask is not None and self.mask.runs_user_code

    def refresh(self) -> None:
        if self.mask is not None:
            self.mask.refresh()

    def restricted_to(self, kept: np.ndarray) -> Places:
        """The number of patches shrinks in proportion."""
        count = max(round(self._count * kept.mean()), 1)
        return dataclasses.replace(self, pool=self.pool[kept], _count=count)

    def stratified(self, classes: np.ndarray) -> Places:
        if (found := len(np.unique(classes[self.pool]))) > self._count:
            raise ValueError(f"{self} has fewer samples than the {found:,} classes of its sampler")
        pool = self.pool[classes[self.pool].argsort(kind="stable")]
        return dataclasses.replace(self, pool=pool, _classes=classes)

    def _choices(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, where in `pool` its possible images start, and how many they are.

        A class gets one sample, and a share of the rest that matches its share of the images.
        """
        if self._classes is None:
            return np.zeros_like(indices), np.full_like(indices, len(self.pool))
        _, starts, counts = np.unique(
            self._classes[self.pool], return_index=True, return_counts=True
        )
        spare = self._count - len(starts)
        first_samples = np.arange(len(starts)) + starts * spare // len(self.pool)
        own = first_samples.searchsorted(indices, "right") - 1
        return starts[own], counts[own]

    def images_like(self, name: str) -> np.ndarray:
        if self._classes is None:
            self.column(name)  # it raises
        return self.pool[self._choices(np.arange(len(self)))[0]]

    def is_fixed(self) -> bool:
        return False

    def chunk_ids(self) -> None:
        """A local shuffle groups these samples through their keys: see `_draw`."""

    def column(self, name: str) -> Column:
        raise ValueError(f"{self} has no column {name!r}: its patches are drawn anew in each epoch")

    def corners(self, indices: np.ndarray, keys: np.ndarray, turn: Turn) -> PatchCorners:
        if self._seed is not None:
            keys = random.fold(random.key_of(self._seed), indices)
        at = self._draw(keys, indices)
        if self.mask is not None:
            self._apply_mask(self.mask, at, indices, keys, turn)
        return at

    def _draw(self, keys: np.ndarray, indices: np.ndarray) -> PatchCorners:
        """Draw each corner uniformly, in two stages.

        A key's leading bits choose the image, and the chunk under the patch's centre. The whole key
        chooses the place there. Keys with the same leading bits thus give patches in one chunk.
        """
        leading = random.leading(keys)
        starts, counts = self._choices(indices)
        image = self.pool[starts + random.below(leading, counts)]
        first, last = self.aligned.corner_limits(image)
        chunks = self.aligned.chunks(image)
        axes = np.arange(first.shape[1])
        chunk_keys = random.fold(random.fold(leading, _CHUNK)[:, None], axes)
        corner = first + random.below(chunk_keys, last - first + 1)
        # The range of corners whose patches are centred in the same chunk as this one.
        start = corner - (corner + self.aligned.extent // 2) % chunks
        low, high = np.maximum(start, first), np.minimum(start + chunks, last + 1)
        position_keys = random.fold(random.fold(keys, _POSITION)[:, None], axes)
        return PatchCorners(image, low + random.below(position_keys, high - low))

    def _apply_mask(
        self,
        mask: ForegroundMask,
        at: PatchCorners,
        indices: np.ndarray,
        keys: np.ndarray,
        turn: Turn,
    ) -> None:
        """Draw again, in place, until each patch has enough foreground."""
        rows = np.arange(len(keys))
        best = 0.0
        for attempt in range(_ATTEMPTS):
            fractions = mask.fractions(at.image[rows].tolist(), at.corner[rows], turn)
            rejected = (fractions < self.fraction) | (fractions == 0)
            rows = rows[rejected]
            if not len(rows):
                return
            best = max(best, fractions[rejected].max())
            again = self._draw(random.fold(random.fold(keys[rows], _RETRY), attempt), indices[rows])
            at.image[rows], at.corner[rows] = again.image, again.corner
        raise ValueError(
            f"none of {_ATTEMPTS} patches had min_share={self.fraction} of foreground (the best "
            f"had {best:.2g}): lower it, or use gl.foreground or gl.grid(mask=)"
        )


@dataclasses.dataclass(eq=False, repr=False)
class ForegroundPlaces(RandomPlaces):
    """Here `fraction` is how many of the patches are centred on foreground."""

    _voxels: Lru = dataclasses.field(default_factory=lambda: Lru(_VOXEL_CACHE_BYTES))

    def identity(self) -> Any:
        return super().identity() | {"centred": True}

    def _apply_mask(
        self,
        mask: ForegroundMask,
        at: PatchCorners,
        indices: np.ndarray,
        keys: np.ndarray,
        turn: Turn,
    ) -> None:
        """Centre evenly spaced samples, so that every epoch has exactly the fraction."""
        centred = round(self.fraction * len(self))
        rows = [r for r, i in enumerate(indices.tolist()) if i * centred % len(self) < centred]
        voxel_keys = random.fold(keys, _VOXEL)
        draw_keys = random.fold(voxel_keys[:, None], np.arange(len(self.aligned.axes) + 1))
        starts, counts = self._choices(indices)
        for row in rows:
            pool = self.pool[starts[row] :][: counts[row]]
            found = self._find_image(
                mask, int(at.image[row]), pool, voxel_keys[row : row + 1], turn
            )
            if found is None:  # a class, such as healthy slides, may have no foreground at all
                continue
            number, voxels = found
            coarse, full = mask.lengths(number)
            flat = voxels[random.below(draw_keys[row, :1], len(voxels))[0]]
            voxel = np.array(np.unravel_index(flat, coarse))
            # The voxels of the image that this voxel of the mask covers.
            low, high = voxel * full // coarse, -(-(voxel + 1) * full // coarse)
            centre = low + random.below(draw_keys[row, 1:], high - low)
            first, last = self.aligned.corner_limits(np.array([number]))
            at.image[row] = number
            at.corner[row] = np.clip(centre - self.aligned.extent // 2, first[0], last[0])

    def _find_image(
        self, mask: ForegroundMask, number: int, pool: np.ndarray, key: np.ndarray, turn: Turn
    ) -> tuple[int, np.ndarray] | None:
        """This image and its foreground. If it has none, a random one of `pool` that has some."""
        if len(voxels := self._foreground(mask, number, turn)):
            return number, voxels
        shuffled = pool[random.fold(random.fold(key, _RETRY), pool).argsort()]
        for other in shuffled.tolist():
            if len(voxels := self._foreground(mask, other, turn)):
                return other, voxels
        if len(pool) < len(self.pool):
            return None
        raise ValueError(f"{self} found no foreground in any of {len(self.pool):,} images")

    def _foreground(self, mask: ForegroundMask, number: int, turn: Turn) -> np.ndarray:
        key = mask.cache_key(number)
        if self._voxels.get(key) is None:
            turn.wait_for_earlier()  # an earlier batch may be scanning the same mask
        if (voxels := self._voxels.get(key)) is None:
            voxels = _sample_foreground(mask, number)
            self._voxels.put(key, voxels, voxels.nbytes)
        return voxels


def _sample_foreground(mask: ForegroundMask, number: int) -> np.ndarray:
    """The flat positions of a mask's foreground, or a uniform sample of about `_VOXELS_KEPT`."""
    shape = mask.lengths(number)[0]
    voxels = np.empty(0, np.int64)
    rate = 1.0  # the fraction of the foreground so far that `voxels` holds
    for step, (corner, block) in enumerate(mask.blocks(number)):
        new = np.flatnonzero(block)
        new_rate = min(rate, _VOXELS_KEPT / max(len(voxels) / rate + len(new), 1))
        if new_rate < 1:
            keys = random.fold(random.fold(random.key_of(number), step), np.arange(3))[:, None]
            voxels = voxels[random.fraction(random.fold(keys[0], voxels)) < new_rate / rate]
            count = int(len(new) * new_rate + random.fraction(keys[1])[0])
            new = new[random.below(random.fold(keys[2], np.arange(count)), max(len(new), 1))]
            rate = new_rate
        coordinates = np.array(np.unravel_index(new, block.shape)) + corner[:, None]
        voxels = np.append(voxels, np.ravel_multi_index(tuple(coordinates), shape))
    return voxels


def _placement(
    kind: type[RandomPlaces], call: str, n: int, seed: Any, mask: Any, fraction: float, test: Any
) -> Placement:
    """`call` is how the placement prints, without its closing bracket."""
    count = check_int("n", n)
    text = f"{call})" if seed is None else f"{call}, fixed=True, seed={seed})"

    def bind(aligned: AlignedImages) -> Places:
        opened = None if mask is None else ForegroundMask(aligned, mask, test)
        return kind(aligned, np.arange(len(aligned)), opened, fraction, text, count, seed)

    return Placement(text, bind)


def anywhere(
    n: int,
    fixed: bool = False,
    *,
    seed: int = 0,
    mask: MaskLike | None = None,
    min_share: float = 0.0,
    test: ForegroundTest | None = None,
) -> Placement:
    """`n` patches in each epoch. Images are equally likely, and so are the positions in an image.

    Args:
        fixed: Take the same patches in every epoch and under any loader, as for validation.
        seed: Chooses those fixed patches.
        mask, min_share, test: As in `gl.grid`. A patch with too little foreground is drawn again.
    """
    if mask is None and (min_share or test):
        raise ValueError("min_share and test need mask=")
    call = f"anywhere({n}" if mask is None else f"anywhere({n}, min_share={min_share}"
    fraction = check_fraction("min_share", min_share)
    return _placement(RandomPlaces, call, n, int(seed) if fixed else None, mask, fraction, test)


def foreground(
    field: MaskLike,
    n: int,
    share: float = 1 / 3,
    *,
    fixed: bool = False,
    seed: int = 0,
    test: ForegroundTest | None = None,
) -> Placement:
    """`n` patches in each epoch, of which some are centred on a non-zero voxel of `field`.

    The centred patches come from the images that have such a voxel, and move inward at a border.
    The others lie anywhere. A mask is scanned when it is first needed, and about 32,000 of its
    voxels are kept.

    Args:
        field: The name of a field, or a mask as in `gl.grid`.
        share: The exact fraction of the patches that are centred.
        fixed, seed: As in `gl.anywhere`.
        test: As in `gl.grid`, such as `lambda labels: labels == 2` for one class.
    """
    if field is None:
        raise TypeError("field must name the mask, as in gl.foreground('mask', 1000)")
    call = f"foreground({field if isinstance(field, str) else 'a mask'!r}, {n}, share={share:.3g}"
    share = check_fraction("share", share)
    return _placement(ForegroundPlaces, call, n, int(seed) if fixed else None, field, share, test)
