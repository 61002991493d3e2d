"""What is recorded: how to make each object, and how to use it.

Paths are relative to the folder that `data.write` filled. Every name starts with its area.
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import zarr

import gpuload as gl
from gpuload import transforms as T
from tests.compat import data, user_code

SERVER = "GPULOAD_TEST_SERVER"  # the environment variable with the URL of the data's folder
ROLES = {"masks": ["mask"], "points": ["points"]}


class Case(NamedTuple):
    make: Callable
    use: Callable  # takes the object, and returns what is compared
    since: str  # the first release that can make it


CASES = {}


def add(area, use, makers, since="924aafd"):
    CASES.update({f"{area}-{name}": Case(make, use, since) for name, make in makers.items()})


# Transforms

STEPS = {
    "apply": {"fn": user_code.halve, "per_slice": True},
    "center_crop": {"size": (10, 10)},
    "pad": {"by": 1, "multiple": (4, 4), "fill": 3, "mask_fill": 2},
    "random_affine": {"degrees": 40, "scale": (0.8, 1.2), "shear": 9, "translate": 2, "p": 0.9},
    "random_elastic": {"magnitude": (0.5, 1.5), "wavelength": 9, "padding": "reflection"},
    "random_zoom": {"padding": "border"},
    "random_flip": {},
    "resize": {"size": (15, 13)},
    "zoom": {"factor": (0.9, 1.1)},
    "random_weighted_crop": {"size": (11, 11), "weights": "mask"},
    "random_crop": {"size": (9, 9)},
    "random_quarter_turn": {},
    "random_transpose": {},
    "random_color_jitter": {
        "brightness": 0.2,
        "contrast": 0.3,
        "saturation": 0.2,
        "hue": 0.1,
        "white": 255,
    },
    "random_hsv": {"hue": 0.1, "saturation": 0.2, "value": 0.2, "white": 255},
    "random_stain_jitter": {"white": 255},
    "random_poisson_noise": {"photons": (0.5, 2), "p": 0.5},
    "random_gamma": {"per_channel": True},
    "random_gain": {"channels": [2, 0]},
    "random_offset": {"offset": (-9, 9)},
    "random_contrast": {},
    "random_invert": {"maximum": 255, "p": 0.5},
    "random_histogram_shift": {},
    "random_blur": {},
    "random_sharpen": {},
    "random_low_resolution": {},
    "random_channel_shift": {},
    "random_multiplicative_noise": {},
    "random_noise": {"std": (1, 3)},
    "normalize": {"center": "index", "width": [1, 2, 3]},
    "normalize_range": {"low": -50, "high": 300, "clip": True},
    "percentile_normalize": {"lower": 2, "upper": 98},
    "standardize": {"where": "mask"},
    "random_cutout": {"count": 2, "fill": 1},
    "random_channel_dropout": {"rate": 0.4},
    "project_z": {"mode": ["max", "center", "mean"], "center_where": "index"},
    "dilate": {},
    "mask_pyramid": {"factors": (3,)},
    "one_hot": {"classes": 3},
    "cast": {"dtype": torch.float64, "channels_last": True},
}
NEED_A_SQUARE = ("random_quarter_turn", "random_transpose", "mask_pyramid")
# More options, where they change what a step holds.
VARIANTS = {
    "random_affine_by_axis": lambda: T.random_affine(
        [5, 9, 20], [(0.9, 1.1), (0.6, 0.8)], [3, 4, 5], spacing=(2, 1, 1), antialias=True, fill=7
    ),
    "random_elastic_by_axis": lambda: T.random_elastic(1, 7, axes=(-2, -1), spacing=(3, 1, 1)),
    "random_flip_on": lambda: T.random_flip(axes=(-1,), p=0.7, on=["image", "mask", "points"]),
    "percentile_normalize_masked": lambda: T.percentile_normalize(
        clip=True, where="mask", per_channel=False
    ),
}


def keys():
    return gl.random.keys(4, 7)


def step(name):
    return getattr(T, name)(**STEPS[name])


def use_step(transform, ndims, square=False):
    """Compose it too, as a user may do with a step from a checkpoint."""
    steps = [T.center_crop((12, 12)), transform] if square else [transform]
    composed = T.compose(*steps, **ROLES)
    batches = [data.batch(ndim) for ndim in ndims]
    return {
        "batch": [composed(batch, keys()) for batch in batches],
        "drawn": [T.drawn(composed, batch, keys()) for batch in batches],
        "text": repr(transform),
    }


for name in STEPS:
    ndims = (3,) if name == "project_z" else (2, 3)
    use = functools.partial(use_step, ndims=ndims, square=name in NEED_A_SQUARE)
    add("transforms-step", use, {name: functools.partial(step, name)})
add("transforms-step", functools.partial(use_step, ndims=(3,)), VARIANTS)


def recipe(ndim):
    """Every step, in one transform."""
    steps = [step(name) for name in STEPS if ndim == 3 or name != "project_z"]
    return T.compose(branches(), *steps, **ROLES, valid="valid")


def branches():
    either = T.one_of(T.random_gain(), T.random_affine(20), weights=(1, 2), p=0.9)
    group = T.compose(T.random_flip(p=1), T.random_offset(), p=0.5)
    return T.compose(either, group, user_code.add_noise, **ROLES)


def geometry():
    steps = T.random_flip(), T.one_of(T.random_affine(30), T.random_zoom()), T.center_crop((8, 9))
    return T.compose(*steps, **ROLES)


def short():
    return T.compose(T.random_flip(), T.random_gain(), **ROLES)


def call(transform, ndim=2):
    repr(transform)
    return transform(data.batch(ndim), keys())


def use_geometry(transform):
    moved = call(transform)
    back = T.invert(transform, (12, 14), **ROLES, valid="valid")(moved, keys())
    return {"moved": moved, "back": back, "read_size": T.read_size(transform, (8, 9))}


def use_inverse(inverse):
    return inverse(call(geometry()), keys())


add("transforms", call, {"recipe_2d": lambda: recipe(2)})
add("transforms", lambda transform: call(transform, 3), {"recipe_3d": lambda: recipe(3)})
add("transforms", use_geometry, {"geometry": geometry})
add("transforms", use_inverse, {"invert": lambda: T.invert(geometry(), (12, 14), **ROLES)})
add(
    "transforms",
    call,
    {
        "branches": branches,
        "views": lambda: T.compose(T.views(a=short(), b=T.random_noise(2)), **ROLES),
        "repeat": lambda: T.repeat(short(), 2),
        "compile": lambda: T.compile(T.random_gain(), backend="eager"),
    },
)
# Inductor is slow, and rounds differently, so this one is not called.
add("transforms", lambda made: call(made.uncompiled), {"inductor": lambda: T.compile(short())})

# A recipe's text does not hold these options, or not all of their digits.
THIRDS = np.array([1, 2, 4]) / 3
UNPRINTED = {
    "arrays": lambda: T.compose(
        T.normalize(THIRDS * 100, THIRDS.astype("float32")),
        T.normalize_range("index", THIRDS * 1000),
        T.random_affine(THIRDS[:2] * 50, spacing=THIRDS[1:], fill=np.float32(0.1)),
        T.one_of(T.random_gain(), T.random_offset(), T.random_flip(), weights=THIRDS),
        T.zoom(THIRDS[1:]),
        T.center_crop(np.array([7, 9])),
        **ROLES,
    ),
    "series": lambda: T.normalize(pd.Series(THIRDS), pd.Series(THIRDS * 7)),
    "containers": lambda: T.compose(
        T.center_crop(torch.Size([9, 8]), on=dict.fromkeys(["image", "mask", "points"]).keys()),
        T.random_gain(channels=range(1, 3), per_channel=np.True_),
        T.pad(by=np.int64(1), fill=float("-inf")),
        **ROLES,
    ),
    "callables": lambda: T.compose(
        user_code.AddNumber(3),
        T.one_of(user_code.AddNumber(5), T.apply(functools.partial(torch.clamp, min=9, max=99))),
        T.apply(torch.nn.Sequential(torch.nn.AvgPool2d(3, 1, 1), torch.nn.ReLU()), on="image"),
        T.apply(functools.partial(T.functional.gain, factor=torch.full((4, 1), 1.5))),
        T.views(a=user_code.AddNumber(7), b=T.apply(user_code.halve)),
    ),
    "compile_function": lambda: T.compile(user_code.add_noise, backend="eager"),
}
add("transforms", call, UNPRINTED)


def mixed():
    """Its inverse holds only some of its steps."""
    steps = T.random_gain(), user_code.add_noise, T.one_of(T.random_noise(), T.random_flip(p=1))
    return T.compose(*steps, T.random_affine(25), **ROLES)


def undo_mixed(inverse):
    moved = call(mixed())
    return inverse({name: moved[name] for name in ("image", "points")}, keys())


add(
    "transforms",
    undo_mixed,
    {"invert_mixed": lambda: T.invert(mixed(), points=["points"], valid="valid")},
)
add("transforms", undo_mixed, {"invert_without_names": lambda: T.invert(mixed())})


def call_without_points(transform):
    """`T.apply` cannot move points, and refuses to leave them behind."""
    batch = data.batch(2)
    return batch | transform({name: batch[name] for name in batch if name != "points"}, keys())


add(
    "transforms",
    call_without_points,
    {"apply_moves": lambda: T.compose(T.apply(user_code.mirror, moves=True), masks=["mask"])},
    since="60f4ece",
)


def own_steps():
    """Imported here, since the first release has no `T.step`."""
    from tests.compat import user_steps

    return user_steps


def twisted(**options):
    return T.warp(user_code.slant, user_code.unslant, slope=(-0.4, 0.4), **options)


def with_flows(transform):
    batch = data.batch(2)
    return transform(batch | {"flows": batch["image"][:, :2].float()}, keys())


def undo_warp(inverse):
    return inverse(call(T.compose(twisted(), T.random_resized_crop(8), **ROLES)), keys())


add(
    "transforms",
    call,
    {
        "own_step": lambda: own_steps().add_wave((1, 9), kind=torch.cos, p=0.7, channels=[0, 2]),
        "own_step_defaults": lambda: own_steps().add_wave(on="image"),
        "own_step_undecorated": lambda: T.step(user_code.roll, static="by")(by=(1, 2), gain=2),
        "warp": lambda: T.compose(twisted(axes=(-2, -1), fill=3, mask_fill=2, p=0.8), **ROLES),
        "warp_one_way": lambda: T.warp(
            user_code.slant, slope=0.25, static="slope", padding="border", on="image"
        ),
        "random_resized_crop": lambda: T.compose(
            T.random_resized_crop((8, 9), (0.3, 0.9), p=0.8), **ROLES
        ),
        "random_invert_threshold": lambda: T.random_invert(255, threshold=120),
        "apply_draw": lambda: T.apply(
            user_code.scale_and_shift, draw={"scale": (1, 2), "shift": [(0, 1), (3, 4), 5]}, p=0.6
        ),
        "views_repeated": lambda: T.compose(
            T.views(large=T.repeat(short(), 2), small=T.repeat(T.random_crop(5), 3), same=short()),
            **ROLES,
        ),
        "compile_repeat": lambda: T.compile(T.repeat(T.random_gain(), 2), backend="eager"),
    },
    since="60f4ece",
)
add(
    "transforms",
    with_flows,
    {"vectors": lambda: T.compose(T.random_affine(40), **ROLES, vectors=["flows"])},
    since="60f4ece",
)
add(
    "transforms",
    lambda transform: transform((data.batch(2)["image"], data.batch(2)["mask"]), keys()),
    {"tuples": lambda: T.compose(T.random_flip(), T.random_gain(on=0), masks=[1])},
    since="60f4ece",
)
add(
    "transforms",
    undo_warp,
    {
        "invert_warp": lambda: T.invert(
            T.compose(twisted(), T.random_resized_crop(8), **ROLES), (12, 14), valid="valid"
        )
    },
    since="60f4ece",
)


# Sources


def plate(**options):
    return gl.images("plate.zarr", **options)


def slides():
    return gl.images("slides/{ID}.npy", axes="yxc")


def volumes(at, **options):
    fields = {"image": plate(channels=["GFP", "Phase"]), "mask": plate(label="nuclei")}
    return gl.patches(fields, {"z": 2, "y": 6, "x": 8}, at, **options)


def cells():
    at = gl.centers("tracks/{image}/*.csv", border="drop", coordinates={"z": None})
    return gl.patches(plate(statistics="timepoint"), {"z": 2, "y": 4, "x": 6}, at)


def corners(**options):
    return gl.patches(slides(), (8, 6), gl.corners("patches.csv", **options))


def triplets():
    positive = gl.related(same="track_id", offset={"t": 1})
    negative = gl.related(same="t", different="track_id", across_images=True)
    return gl.views(cells(), positive=positive, negative=negative, again=gl.related())


def molecules(**options):
    fields = {name: f"molecules/*_{name}.npy" for name in ("pos", "z", "energy")}
    return gl.rows(fields, ragged=["pos", "z"], **options)


def weather(**options):
    offsets = {"input": [-1, 0], "target": [2]}
    return gl.time_windows("weather.zarr", ["temperature"], offsets, **options)


def with_statistics_file():
    gl.stats("plate.zarr", "statistics.json", overwrite=True)
    return plate(statistics="image", statistics_file="statistics.json")


def loader(source, batch_size=4, **options):
    return gl.Loader(source, batch_size, **{"shuffle": True, "seed": 3, "device": "cpu"} | options)


def two_epochs(made):
    with made:
        return {"epochs": [list(resumed_as_released(made)) for _ in range(2)], "state": state(made)}


def state(made):
    """As the releases wrote it. They had one open run with `local=`."""
    found = made.state_dict()
    found.get("sampler", {}).pop("open_runs", None)
    return found


def resumed_as_released(made):
    if "local" in state(made).get("sampler", {}):
        made.load_state_dict(state(made))
    return made


def use_source(source):
    repr(source)
    return two_epochs(loader(source)) | {"length": len(source), "sample": source[1]}


def use_and_split(source, by=None):
    parts = gl.split(source, [0.6, 0.4], by, seed=1)
    return use_source(source) | {"parts": [loader(part).peek() for part in parts]}


def use_images(images):
    repr(images)
    first = images[0]
    size = (4, 6) if "z" not in first.axes else (2, 4, 6)
    found = {"length": len(images), "labels": images.labels, "image": use_image(first)}
    return found | two_epochs(loader(gl.patches(images, size, gl.anywhere(6))))


def use_image(image):
    names = ("axes", "channels", "channel_names", "lengths")
    return {name: getattr(image, name) for name in names} | {"shape": image.array.shape}


PADS = {"image": "reflect", "mask": -1}
BRIGHT = {"test": user_code.is_bright, "min_share": 0.3}
add(
    "sources",
    use_and_split,
    {
        "anywhere": lambda: volumes(gl.anywhere(10), within={"z": (1, 4)}),
        "foreground": lambda: volumes(gl.foreground("mask", 10, share=0.5), pad=PADS),
        "centers": cells,
        "corners": corners,
        "grid": lambda: gl.patches(slides(), (16, 12), gl.grid(2)),
        "views": triplets,
        "rows_preloaded_ragged": molecules,
        "rows_mapped_ragged": lambda: molecules(preload=0),
        "time_windows": weather,
        "concat": lambda: gl.concat([corners(), corners(border="shift")]),
        "subset": lambda: gl.subset(corners(), [9, 2, 4, 5, 5, 12, 17]),
    },
)
add(
    "sources",
    functools.partial(use_and_split, by="index"),  # the default is by image
    {
        "map_table": lambda: gl.map("patches.csv", user_code.describe_row, ragged=["digits"]),
    },
)
add(
    "sources",
    use_source,
    {
        "anywhere_fixed": lambda: gl.patches(slides(), (8, 6), gl.anywhere(7, fixed=True, seed=2)),
        "anywhere_masked": lambda: gl.patches(
            slides(), (8, 6), gl.anywhere(7, mask=slides(), **BRIGHT)
        ),
        "anywhere_padded": lambda: gl.patches(slides(), (32, 6), gl.anywhere(5), pad="reflect"),
        "grid_masked": lambda: gl.patches(slides(), (8, 6), gl.grid(mask=slides(), **BRIGHT)),
        "centers_one_channel": lambda: gl.patches(
            plate(),
            {"y": 8, "x": 8},
            gl.centers(
                {"image": ["A/1/0", "B/1/0"], "y": [1, 9], "x": [7, 30], "dye": ["GFP", "Phase"]},
                channel="dye",
                coordinates={"t": None, "z": None},
            ),
            pad=5,
        ),
        "rows_preloaded": lambda: gl.rows({"row": "plane.npy"}, dtype={"row": "float32"}),
        "rows_mapped": lambda: gl.rows({"row": "plane.npy"}, preload=0),
        "rows_in_memory": lambda: gl.rows({"row": data.plane()}),
        "rows_hdf5": lambda: gl.rows({"pos": "molecules.h5/*/pos"}, preload=0, ragged=["pos"]),
        "time_windows_cropped": lambda: weather(
            select={"level": [850]},
            between=(None, "2017"),
            size={"latitude": 4, "longitude": 5},
            wrap="longitude",
        ),
        "map_dataset": lambda: gl.map(range(9), user_code.square, workers=2),
        "map_patches": lambda: gl.map(corners(), user_code.add_up_image),
        "map_processes": lambda: gl.map(range(9), user_code.square, workers=1, processes=True),
        "map_replacing": lambda: gl.map(
            range(12), user_code.refuse_multiples_of_five, on_error="replace"
        ),
        "concat_weighted": lambda: gl.concat([corners(), corners()], weights=[3, 1]),
        "concat_datasets": lambda: gl.concat([user_code.Dataset(), user_code.Dataset()]),
        "split_by_column": lambda: gl.split(corners(), [0.7, 0.3], by="patient")[0],
        "split_anywhere": lambda: gl.split(volumes(gl.anywhere(9)), [0.7, 0.3])[0],
        "split_views": lambda: gl.split(triplets(), [0.7, 0.3])[0],
        "split_time_windows": lambda: gl.split(weather(), [0.6, 0.4])[0],
    },
)
add(
    "sources",
    lambda source: two_epochs(loader(source)),
    {
        "dataset": user_code.Dataset,
        "split_table": lambda: gl.split(gl.table("patches.csv"), [0.7, 0.3], by="patient")[0],
        "indexed": lambda: gl.indexed(iter(range(100, 200)), length=9),
    },
)
add(
    "sources",
    lambda at: two_epochs(loader(gl.patches(slides(), (16, 12), at))),
    {
        "placement_anywhere": lambda: gl.anywhere(5),
        "placement_foreground": lambda: gl.foreground("image", 5),
        "placement_centers": lambda: gl.centers("patches.csv", border="shift"),
        "placement_corners": lambda: gl.corners("patches.csv", border="shift"),
        "placement_grid": gl.grid,
    },
)
add(
    "sources",
    lambda relation: two_epochs(loader(gl.views(cells(), other=relation))),
    {"related": lambda: gl.related(same="track_id", offset={"t": 1})},
)


# Formats


def use_array(array):
    repr(array)
    names = ("shape", "chunks", "axes", "fill_value", "missing", "ndim")
    windows = gl.read(array, [[0, 0], [7, 13], [16, 25]], (6, 5), device="cpu", pad=9)
    found = {name: getattr(array, name) for name in names}
    return found | {"dtype": array.dtype.name, "windows": windows}


def use_table(table):
    repr(table)
    large = table.filter(table["area"] > 0.5)
    found = {"names": table.names, "rows": large.rows, "kind": large["kind"]}
    return found | two_epochs(loader(table))


def in_zarr_store():
    return zarr.create_array(zarr.storage.MemoryStore(), data=data.plane(), chunks=(10, 16))


FILES = {
    "zarr_v2": "v2.zarr",
    "zarr_v3": "v3.zarr",
    "zarr_sharded": "sharded.zarr",
    "zarr_filtered": "filtered.zarr",
    "zarr_zipped": "zarr.zip",
    "npy": "plane.npy",
    "npz": "planes.npz/second",
    "sparse": "sparse.npz",
    "hdf5_gzip": "plane.h5/gzip",
    "hdf5_lzf": "plane.h5/lzf",
    "tiff_zlib": "zlib.tif",
    "tiff_lzw": "lzw.tif",
}
add("formats-array", use_array, {n: functools.partial(gl.open_array, p) for n, p in FILES.items()})
add(
    "formats-array",
    use_array,
    {
        "numpy": lambda: gl.open_array(data.plane()),
        "device": lambda: gl.open_array(user_code.DeviceData(torch.arange(560).view(20, 28))),
        "zarr_store": lambda: gl.open_array(in_zarr_store()),
        "http": lambda: gl.open_array(f"{os.environ[SERVER]}/sharded.zarr", missing="error"),
    },
)
add(
    "formats-images",
    use_images,
    {
        "plate": lambda: plate(channels=["GFP"]),
        "label": lambda: plate(label="nuclei"),
        "statistics_file": with_statistics_file,
        "template": slides,
        "list": lambda: gl.images(["zlib.tif", "v3.zarr", data.plane()]),
    },
)
add("formats-images", use_image, {"one": lambda: plate()[1]})
add(
    "formats-table",
    use_table,
    {
        "csv": lambda: gl.table("patches.csv"),
        "filtered": lambda: gl.table("patches.csv", text=["ID"]).filter(kind=["fat", "stroma"]),
        "columns": lambda: gl.table({"area": np.arange(6) / 4, "kind": list("abcabc")}),
    },
)


# Loaders

SAMPLERS = {
    "weights": {"weights": "area"},
    "weights_array": {"weights": np.arange(18.0), "steps": 3},
    "balance": {"balance": "kind"},
    "group": {"group": "patient"},
    "group_mixed": {"group": "ID", "balance": "kind", "mix": 0.25},
    "local": {"local": 2},
    "steps": {"steps": 3},
}


def augmented(**options):
    augment = T.compose(T.random_flip(), T.random_noise(2), masks=["mask"])
    return loader(volumes(gl.anywhere(14)), transform=augment, **options)


def use_loader(made):
    repr(made)
    found = {"before": state(made), "length": len(made)} | two_epochs(made)
    return found | {"report": use_report(made.explain())}


def stop_in_second_epoch(made):
    made.set_epoch(1)
    with made:
        next(iter(made))


def resume(made):
    made.load_state_dict(made.state_dict())
    return use_loader(made)


def resumed():
    made = augmented()
    stop_in_second_epoch(made)
    made.load_state_dict(made.state_dict())
    return made


def use_report(made):
    """Times vary, and so does how far a loader has read ahead."""
    repr(made)
    return {name: getattr(made, name) for name in ("device", "batches", "samples", "failures")}


add(
    "loader",
    use_loader,
    {
        "augmented": augmented,
        "resumed": resumed,
        "in_order": lambda: augmented(shuffle=False, drop_last=True, cache=gl.Cache("1MB")),
        "rank_0": lambda: augmented(rank=0, world_size=2),
        "rank_1": lambda: augmented(rank=1, world_size=2),
        "rank_1_groups": lambda: loader(
            corners(), 3, rank=1, world_size=2, sampler=gl.sampler(group="patient")
        ),
        "local_anywhere": lambda: augmented(sampler=gl.sampler(local=2)),
        "dataset": lambda: loader(user_code.Dataset(), transform=T.random_flip(), threads=2),
        "collate_fn": lambda: loader(range(10), collate_fn=user_code.collate_sum),
        "table": lambda: loader(gl.table("patches.csv")),
    },
)
add("loader", resume, {"mid_epoch": augmented})
add(
    "loader-sampler",
    lambda rule: two_epochs(loader(corners(), sampler=rule)),
    {name: functools.partial(gl.sampler, **options) for name, options in SAMPLERS.items()},
)
add("loader", list, {"prefetch": lambda: gl.prefetch([torch.arange(3)] * 2, device="cpu")})


# Reading


def use_cache(cache):
    repr(cache)
    array = gl.open_array("v3.zarr")
    windows = [gl.read(array, [[3, 4]], (5, 6), device="cpu", cache=cache) for _ in range(2)]
    return {"windows": windows, "budget": cache.budget, "lookups": cache.hits + cache.misses}


add("reading", use_cache, {"cache": lambda: gl.Cache("1MB")})
add("reading", lambda route: route.name, {"route": lambda: gl.explain_route("v3.zarr", "cpu")})


# A checkpoint


def hyperparameters():
    return {"transform": short(), "source": triplets(), "loader": augmented(), "rate": 0.1}
