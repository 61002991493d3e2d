"""Patches of a slide of JPEG tiles, against OpenSlide and fastslide on a thread for each core.

The slide repeats the tissue of a real one, which `$GPULOAD_SLIDE` names: OpenSlide's public
CMU-1-Small-Region.svs, or any other SVS file of JPEG tiles.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gpuload as gl
from benchmarks import stores, timing
from benchmarks.journal import measure
from benchmarks.sizes import sized

SIZE = 224
TILES = sized(100, 12)  # along each side
BATCH, BATCHES = sized((256, 4), (4, 2))
PIXEL = 0.499


def write_slide(path, real):
    """The 50 fullest tiles of `real`, as they are stored. Level 1 is a quarter as long."""
    import tifffile

    with tifffile.TiffFile(real) as file, tifffile.TiffWriter(path) as writer:
        page, stored = file.pages[0], Path(real).read_bytes()
        ranges = zip(page.dataoffsets, page.databytecounts, strict=True)
        tiles = sorted((stored[at : at + n] for at, n in ranges), key=len)[-50:]
        for count in (TILES, TILES // 4):
            side = count * page.tilewidth
            writer.write(
                (tiles[i * 7 % len(tiles)] for i in range(count**2)),
                shape=(side, side, 3),
                dtype="u1",
                tile=page.tile,
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"},
                subsampling=(1, 1),
                photometric="rgb",
                jpegtables=page.jpegtables,
                description=f"Aperio Image Library\n{side}x{side} JPEG/RGB|MPP = {PIXEL}",
                metadata=None,
            )
            if count == TILES:  # in an SVS file, a thumbnail follows the first level
                thumbnail = np.zeros((8, 8, 3), "u1")
                writer.write(thumbnail, description="Aperio Image Library", metadata=None)


def slide():
    path = stores.FOLDER / "jpeg_slide.svs"
    if not path.exists():
        stores.FOLDER.mkdir(parents=True, exist_ok=True)
        write_slide(partial := path.with_suffix(".partial"), os.environ["GPULOAD_SLIDE"])
        partial.rename(path)
    return path


def with_openslide(path):
    import openslide

    opened = openslide.OpenSlide(path)
    return lambda y, x, side: np.asarray(opened.read_region((x, y), 0, (side, side)))[..., :3]


def with_fastslide(path):
    import fastslide

    opened = fastslide.FastSlide.from_file_path(str(path))
    return lambda y, x, side: opened.read_region((x, y), 0, (side, side)).numpy()[..., :3]


def peer_epoch(read, factor, pool, corners):
    """The last batch. A peer delivers uint8, and shrinks with Pillow."""
    from PIL import Image

    def patch(corner):
        pixels = read(*corner, SIZE * factor)
        if factor == 1:
            return pixels
        return np.asarray(Image.fromarray(pixels).resize((SIZE, SIZE), Image.BILINEAR))

    for batch in corners.reshape(BATCHES, BATCH, 2).tolist():
        result = np.stack(list(pool.map(patch, batch)))
    return result


def our_epoch(fields, options, device, corners):
    """The last batch. The time includes opening the slide and making the loader."""
    at = gl.corners({"y": corners[:, 0], "x": corners[:, 1]})
    source = gl.patches(fields, (SIZE, SIZE), at, pad=0, **options)
    with gl.Loader(source, BATCH, device=device, head_start=False) as loader:
        for batch in loader:
            result = batch["image"]
    return result.permute(0, 2, 3, 1)


def at_random(rng, side):
    return 2 * rng.integers(0, side // 2 - SIZE, (BATCHES * BATCH, 2))


def on_a_grid(rng, side):
    """Rows of 64 patches, from a random row on."""
    rows, columns = np.divmod(np.arange(BATCHES * BATCH), min(64, side // SIZE))
    return SIZE * np.column_stack([rows + rng.integers(side // SIZE - rows.max()), columns])


def against_peers(place, options, factor, device, rounds):
    def compare(results):
        ours = results.pop("gpuload").cpu().numpy().astype("f4")
        for theirs in results.values():  # JPEG decoders round differently, and filters differ
            assert np.abs(ours - theirs).mean() <= (1 if factor == 1 else 3)

    path = slide()
    peers = {"OpenSlide": lambda: with_openslide(path), "fastslide": lambda: with_fastslide(path)}
    corners = functools.partial(place, np.random.default_rng(0), gl.open_array(path).shape[0])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        contenders = {"gpuload": functools.partial(our_epoch, path, options, device)}
        for name, read in timing.available(peers).items():
            contenders[name] = functools.partial(peer_epoch, read, factor, pool)
        times = timing.race(contenders, corners, compare, device, rounds)
    return timing.summary({name: round(each / BATCHES, 1) for name, each in times.items()})


def with_context(device, rounds):
    """What a second field at 2 µm costs, as a multiple of the time for one at 0.5 µm."""
    path = slide()
    both = {"image": path, "context": path}, {"spacing": {"image": 0.5, "context": 2.0}}
    contenders = {
        "gpuload, one field": functools.partial(our_epoch, path, {"spacing": 0.5}, device),
        "gpuload, two fields": functools.partial(our_epoch, *both, device),
    }
    corners = functools.partial(at_random, np.random.default_rng(0), gl.open_array(path).shape[0])
    times = timing.race(contenders, corners, lambda results: None, device, rounds)
    one, two = (round(each / BATCHES, 1) for each in times.values())
    return {"cost": round(two / one, 2), "milliseconds": {"one field": one, "two fields": two}}


def jpeg_slide(device, rounds):
    if not os.environ.get("GPULOAD_SLIDE"):
        return {"skipped": "set GPULOAD_SLIDE to an SVS file"}
    rows = {
        "random": (at_random, {}, 1),
        "grid": (on_a_grid, {}, 1),
        "at 0.5 um": (at_random, {"spacing": 0.5}, 1),
        "at 1 um": (at_random, {"spacing": 1.0}, 2),
    }
    result = {
        name: measure(name, against_peers, *row, device, rounds) for name, row in rows.items()
    }
    return result | {"with context": measure("with context", with_context, device, rounds)}
