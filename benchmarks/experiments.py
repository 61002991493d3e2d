"""Reading at a spacing, and DINO's crops, each against the libraries that people use for it."""

import copy
import functools
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import torch

import gpuload as gl
from benchmarks import stores, timing, transforms
from benchmarks.sizes import sized
from gpuload import transforms as T

SCANS = [((320, 320, 90), (0.8, 0.8, 2.5)), ((256, 256, 200), (1, 1, 1))]
SCANS += [((360, 360, 60), (0.7, 0.7, 4)), ((300, 300, 150), (0.9, 0.9, 1.5))]
SCANS = sized(SCANS, [((50, 50, 20), sizes) for _, sizes in SCANS])
PATCH, SPACING = sized((96, 96, 96), (12, 12, 12)), 1.5
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = (0.4, 0.4, 0.2, 0.1)
SIDE, LARGE, SMALL = sized((256, 224, 96), (32, 24, 12))  # of an image, and of its crops
# size, area, the chances of blur and of solarizing, and how many crops
VIEWS = [
    (LARGE, (0.4, 1), 1.0, 0.0, 1),
    (LARGE, (0.4, 1), 0.1, 0.2, 1),
    (SMALL, (0.05, 0.4), 0.5, 0.0, 8),
]


def write_scans(folder):
    import nibabel

    rng = np.random.default_rng(0)
    for number, (shape, sizes) in enumerate(SCANS):
        scan = stores.image(shape[::-1], rng).T.astype(np.int16)
        affine = np.diag([-sizes[0], -sizes[1], sizes[2], 1])
        for name, data in (("image", scan), ("label", (scan > np.median(scan)).astype(np.uint8))):
            nibabel.Nifti1Image(data, affine).to_filename(folder / f"{name}_{number}.nii.gz")


def with_monai(folder, lazy):
    """The volumes are loaded and oriented once, as in a `CacheDataset`."""
    import monai.transforms as M
    from monai.data import set_track_meta

    set_track_meta(True)
    on = ["image", "label"]
    load = M.Compose([M.LoadImaged(on, ensure_channel_first=True), M.Orientationd(on, "RAS")])
    volumes = [load({n: folder / f"{n}_{i}.nii.gz" for n in on}) for i in range(len(SCANS))]
    resample = M.Spacingd(on, [SPACING] * 3, mode=["bilinear", "nearest"], dtype=np.float32)
    steps = M.Compose([resample, M.RandSpatialCropd(on, PATCH)], lazy=lazy)

    def batch(_):
        samples = [steps(volumes[i % len(volumes)]) for i in range(8)]
        return {name: torch.stack([each[name].as_tensor() for each in samples]) for name in on}

    return batch


def loaded_scans(folder):
    """For each scan, a float32 image and a label, both (1, X, Y, Z), and the size of a voxel."""
    import nibabel

    def load(name):
        voxels = np.asarray(nibabel.load(folder / name).dataobj)
        return torch.from_numpy(np.ascontiguousarray(voxels[None]))

    return [
        (load(f"image_{i}.nii.gz").float(), load(f"label_{i}.nii.gz"), np.array(sizes))
        for i, (_, sizes) in enumerate(SCANS)
    ]


def patch_batches(patch, scans):
    """`patch` takes a scan, and gives an image and a label."""

    def batch(_):
        patches = timing.side_by_side(patch, [scans[i % len(scans)] for i in range(8)])
        images, labels = zip(*patches, strict=True)
        return {"image": torch.stack(images), "label": torch.stack(labels)}

    return batch


def with_batchgenerators(folder):
    """It knows no spacings, but a fixed scale for each axis does the job on the patch alone."""
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    def prepare(image, label, sizes):
        scale = SPACING / sizes
        warp = SpatialTransform(
            PATCH,
            list(scale * PATCH / 2),
            random_crop=True,
            p_scaling=1,
            scaling=lambda dim, **_: scale[dim],
            mode_seg="nearest",
        )
        return functools.partial(warp, image=image, segmentation=label)

    def patch(warp):
        sample = warp()
        return sample["image"], sample["segmentation"]

    return patch_batches(patch, [prepare(*scan) for scan in loaded_scans(folder)])


def with_torchio(folder):
    """Its target is the patch's own grid, so that it does not resample the whole scan."""
    tio = transforms.import_torchio()

    def prepare(image, label, sizes):
        affine = np.diag([*sizes, 1])
        return tio.Subject(
            image=tio.ScalarImage(tensor=image, affine=affine),
            label=tio.LabelMap(tensor=label, affine=affine),
        )

    def patch(subject):
        room = np.multiply(subject.spatial_shape, subject.spacing) - np.multiply(PATCH, SPACING)
        affine = np.diag([SPACING, SPACING, SPACING, 1])
        affine[:3, 3] = np.random.uniform(0, room)
        # It replaces the voxels of the images that it is given, so those are shallow copies.
        own = tio.Subject({name: copy.copy(image) for name, image in subject.items()})
        sample = tio.Resample((PATCH, affine), copy=False)(own)
        return sample.image.data, sample.label.data

    return patch_batches(patch, [prepare(*scan) for scan in loaded_scans(folder)])


def spacing(device, rounds):
    if not importlib.util.find_spec("nibabel"):
        return {"skipped": "nibabel is not installed"}
    with tempfile.TemporaryDirectory() as folder:
        write_scans(folder := Path(folder))
        peers = {
            "MONAI": lambda: with_monai(folder, False),
            "MONAI, lazy": lambda: with_monai(folder, True),
            "batchgeneratorsv2": lambda: with_batchgenerators(folder),
            "TorchIO": lambda: with_torchio(folder),
        }
        peers = timing.available(peers)
        fields = {name: folder / f"{name}_*.nii.gz" for name in ("image", "label")}
        source = gl.patches(fields, PATCH, gl.anywhere(8), spacing=SPACING, unit="mm")
        loader = gl.Loader(source, 8, device=device, head_start=False, seed=0)
        contenders = {"gpuload": lambda _: list(loader).pop()}  # an epoch of one batch
        contenders |= {
            name: lambda _, f=f: {n: v.to(device) for n, v in f(_).items()}
            for name, f in peers.items()
        }
        times = timing.race(contenders, lambda: None, lambda r: alike(r, "image"), device, rounds)
    return timing.summary(times)


def dino_recipe():
    def crop(size, area, blur, solarized):
        return T.compose(
            T.random_resized_crop(size, area),
            T.random_flip(axes=-1),
            T.normalize_range(0, 255),
            T.random_color_jitter(*JITTER, white=1, p=0.8),
            T.random_color_jitter(saturation=(0, 0), p=0.2),
            T.random_blur((0.1, 2), p=blur),
            T.random_invert(1, threshold=0.5, p=solarized),
            T.normalize(MEAN, STD),
        )

    return T.views(**{f"view{i}": T.repeat(crop(*view), n) for i, (*view, n) in enumerate(VIEWS)})


def with_torchvision():
    """For each sample, since it draws once for a whole batch. It keeps uint8 as long as it can."""
    from torchvision.transforms import v2

    def crop(size, area, blur, solarized):
        steps = [
            v2.RandomResizedCrop(size, area),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(17, (0.1, 2))], blur),
            v2.RandomSolarize(128, solarized),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
        ]
        return v2.Compose(steps)

    crops = [(crop(*view), count) for *view, count in VIEWS]
    return lambda images: {
        f"view{i}_image": torch.stack([steps(image) for image in images for _ in range(count)])
        for i, (steps, count) in enumerate(crops)
    }


def with_kornia():
    import kornia.augmentation as K

    def crop(size, area, blur, solarized):
        return torch.nn.Sequential(
            K.RandomResizedCrop((size, size), area),
            K.RandomHorizontalFlip(),
            K.ColorJitter(*JITTER, p=0.8),
            K.RandomGrayscale(p=0.2),
            K.RandomGaussianBlur(17, (0.1, 2), p=blur),
            K.RandomSolarize(0.0, 0.0, p=solarized),
            K.Normalize(MEAN, STD),
        )

    crops = [(crop(*view), count) for *view, count in VIEWS]

    def augment(images):
        images = images / 255
        return {
            f"view{i}_image": steps(images.repeat_interleave(count, 0))
            for i, (steps, count) in enumerate(crops)
        }

    return augment


def alike(results, *names):
    ours = results["gpuload"]
    for peer, result in results.items():
        for name in names:
            assert result[name].shape == ours[name].shape, f"{peer} gives {result[name].shape}"
            distance = (result[name].mean() - ours[name].mean()).abs() / ours[name].std()
            assert distance < 0.7, f"the mean of {peer} is {distance:.2f} deviations from ours"


def dino(device, rounds):
    rng = np.random.default_rng(0)
    planes = np.stack([stores.image((3, SIDE, SIDE), rng) for _ in range(32)])
    images = torch.from_numpy(planes / planes.max() * 255).to(device, torch.uint8)
    peers = timing.available({"torchvision": with_torchvision, "kornia": with_kornia})
    names = [f"view{i}_image" for i in range(len(VIEWS))]
    contenders = {"gpuload": T.compile(dino_recipe()), **peers}
    return timing.summary(
        timing.race(contenders, lambda: images, lambda r: alike(r, *names), device, rounds)
    )
