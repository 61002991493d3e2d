"""The data that the recorded cases read. A change here invalidates the recording."""

import zipfile
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import scipy.sparse
import tifffile
import torch
import zarr

WELLS = ("A/1", "A/2", "B/1")
SLIDES = ("007", "012")
CHANNELS = ("Phase", "GFP")


def numbers(shape, below, dtype, seed=0):
    """Random integers. `RandomState` gives the same ones in every version of NumPy."""
    return np.random.RandomState(seed).randint(below, size=shape, dtype="int64").astype(dtype)


def plane():
    return numbers((20, 28), 250, "uint16")


def batch(ndim):
    """Four RGB images, with masks and points."""
    shape = (5, 12, 14)[-ndim:]
    entries = {
        "image": numbers((4, 3, *shape), 248, "uint8") + 2,
        "mask": numbers((4, *shape), 3, "int16", seed=1),
        "points": numbers((4, 3, ndim), 16, "float32", seed=2) / 4,
        "index": np.arange(4),
    }
    return {name: torch.from_numpy(value) for name, value in entries.items()}


def write(root):
    """Write every file below the folder `root`."""
    root = Path(root)
    _write_plate(root)
    _write_slides(root)
    _write_molecules(root)
    _write_weather(root)
    _write_formats(root)


def _ome(**entries):
    return {"ome": {"version": "0.5", **entries}}


def _write_image(parent, name, data, channels=(), **attributes):
    kinds = {"t": "time", "c": "channel"}
    axes = [{"name": axis, "type": kinds.get(axis, "space")} for axis in "tczyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1] * 5}]}
    ome = _ome(
        multiscales=[{"axes": axes, "datasets": [level]}],
        omero={"channels": [{"label": channel} for channel in channels]},
    )
    group = parent.create_group(name, attributes=ome | attributes)
    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
    chunks = (1, 1, 4, 12, 16)
    shards = (*data.shape[:2], 4, 24, 32)
    group.create_array("0", data=data, chunks=chunks, shards=shards, compressors=codec)
    return group


def _write_plate(root):
    wells = [{"path": well} for well in WELLS]
    plate = zarr.create_group(root / "plate.zarr", attributes=_ome(plate={"wells": wells}))
    by_time = {str(t): {"mean": 100.0 + t, "std": 20.0} for t in range(2)}
    normalization = {channel: {"timepoint_statistics": by_time} for channel in CHANNELS}
    for seed, well in enumerate(WELLS):
        group = plate.create_group(well, attributes=_ome(well={"images": [{"path": "0"}]}))
        pixels = numbers((2, 2, 4, 24, 32), 250, "uint16", seed)
        image = _write_image(group, "0", pixels, CHANNELS, normalization=normalization)
        blobs = numbers((2, 1, 4, 6, 8), 5, "int16", seed) == 0
        labels = image.create_group("labels", attributes=_ome(labels=["nuclei"]))
        _write_image(labels, "nuclei", blobs.repeat(4, -1).repeat(4, -2).astype("int16"))
        cells = [
            f"{track},{t},{6 + 5 * track},{24 - 7 * track + t},{track % 2}"
            for track in range(3)
            for t in range(2)
        ]
        folder = root / "tracks" / well / "0"
        folder.mkdir(parents=True)
        (folder / "tracks.csv").write_text("\n".join(["track_id,t,y,x,infected", *cells]))


def _write_slides(root):
    (root / "slides").mkdir()
    for seed, name in enumerate(SLIDES):
        slide = numbers((30 + 4 * seed, 26, 3), 100, "uint8", seed)
        slide[8:24, 6:20] += 130
        np.save(root / "slides" / f"{name}.npy", slide)
    kinds = ("tumour", "stroma", "stroma", "fat")
    rows = [
        f"{SLIDES[row % 2]},{row},{2 * (row % 7)},{(row + 1) / 8},{kinds[row % 4]},{row // 6}"
        for row in range(18)
    ]
    (root / "patches.csv").write_text("\n".join(["ID,x,y,area,kind,patient", *rows]))


def _write_molecules(root):
    (root / "molecules").mkdir()
    with h5py.File(root / "molecules.h5", "w") as file:
        for name, atoms in {"ethanol": 3, "uracil": 5}.items():
            positions = numbers((7, atoms, 3), 100, "float32", atoms) / 8
            np.save(root / "molecules" / f"{name}_pos.npy", positions)
            np.save(root / "molecules" / f"{name}_z.npy", numbers(atoms, 9, "int64", atoms))
            np.save(root / "molecules" / f"{name}_energy.npy", positions.sum((1, 2)))
            file.create_dataset(f"{name}/pos", data=positions, compression="gzip")


def _write_weather(root):
    group = zarr.create_group(root / "weather.zarr", zarr_format=2)

    def add(name, data, axes, **attributes):
        attributes["_ARRAY_DIMENSIONS"] = axes
        group.create_array(name, data=data, attributes=attributes, fill_value=None)

    add("time", np.arange(20) * 6, ["time"], units="hours since 2017-12-28")
    add("level", np.array([500, 850]), ["level"])
    packed = numbers((20, 2, 6, 8), 90, "int16")
    axes = ["time", "level", "latitude", "longitude"]
    add("temperature", packed, axes, scale_factor=0.5, add_offset=250.0, missing_value=7)


def _write_formats(root):
    data = plane()
    chunked = {"data": data, "chunks": (10, 16)}
    zarr.create_array(root / "v3.zarr", **chunked)
    zarr.create_array(root / "v2.zarr", **chunked, zarr_format=2)
    zarr.create_array(root / "sharded.zarr", **chunked, shards=(20, 32))
    delta = numcodecs.Delta("<u2")
    zarr.create_array(root / "filtered.zarr", **chunked, zarr_format=2, filters=[delta])
    with zipfile.ZipFile(root / "zarr.zip", "w") as archive:
        for path in (root / "v3.zarr").rglob("*"):
            archive.write(path, path.relative_to(root / "v3.zarr"))
    np.save(root / "plane.npy", data)
    np.savez_compressed(root / "planes.npz", first=data, second=data + 1)
    scipy.sparse.save_npz(root / "sparse.npz", scipy.sparse.csr_matrix(data * (data > 200)))
    with h5py.File(root / "plane.h5", "w") as file:
        file.create_dataset("gzip", **chunked, compression="gzip", shuffle=True)
        file.create_dataset("lzf", **chunked, compression="lzf")
    tifffile.imwrite(root / "zlib.tif", data, tile=(16, 16), compression="zlib")
    tifffile.imwrite(root / "lzw.tif", data, tile=(16, 16), compression="lzw")
