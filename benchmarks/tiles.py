"""Augmenting RGB tiles with masks. MONAI and viscy-transforms borrow kornia's colour jitter."""

import math
import os

import kornia.augmentation as K
import numpy as np
import torch

from benchmarks import stores, timing, transforms
from benchmarks.sizes import sized
from gpuload import transforms as T

BATCH = sized(64, 4)
CROP, SCALE, JITTER = (224, 224), (0.9, 1.1), (0.2, 0.2, 0.2, 0.1)


def recipe():
    return T.compose(
        T.random_affine(180, SCALE),
        T.random_flip(),
        T.center_crop(CROP),
        T.random_color_jitter(*JITTER, white=255),
        T.standardize(),
        masks=["mask"],
    )


def standardize(image):
    std, mean = torch.std_mean(image, (2, 3), correction=0, keepdim=True)
    return (image - mean) / std


def with_kornia():
    geometry = K.AugmentationSequential(
        K.RandomAffine(180, scale=SCALE, p=1),
        K.CenterCrop(CROP),
        K.RandomHorizontalFlip(),
        K.RandomVerticalFlip(),
        data_keys=["input", "mask"],
    )
    jitter = K.ColorJitter(*JITTER)

    def augment(batch):
        image, mask = geometry(batch["image"] / 255, batch["mask"].float())
        return {"image": standardize(jitter(image)), "mask": mask.to(torch.uint8)}

    return augment


def with_compiled_kornia():
    """Dynamo fails on kornia's container, so its modules are compiled without it."""
    warps = [
        K.RandomAffine(180, scale=SCALE, resample=mode, p=1) for mode in ("bilinear", "nearest")
    ]
    flips = [K.RandomHorizontalFlip(), K.RandomVerticalFlip()]
    crop, jitter = K.CenterCrop(CROP), K.ColorJitter(*JITTER)

    def move(tiles, warp, drawn):
        tiles = crop(warp(tiles, params=drawn[0]))
        return flips[1](flips[0](tiles, params=drawn[1]), params=drawn[2])

    @torch.compile
    def augment(batch):
        drawn = [step.forward_parameters(batch["image"].shape) for step in (warps[0], *flips)]
        image = standardize(jitter(move(batch["image"] / 255, warps[0], drawn)))
        return {
            "image": image,
            "mask": move(batch["mask"].float(), warps[1], drawn).to(torch.uint8),
        }

    return augment


def with_monai():
    import monai.transforms as M
    from monai.data import set_track_meta

    set_track_meta(False)
    both, jitter = ["image", "mask"], K.ColorJitter(*JITTER)
    warp = M.RandAffined(
        both,
        CROP,
        1,
        math.pi,
        scale_range=(SCALE[1] - 1,) * 2,
        mode=["bilinear", "nearest"],
        padding_mode="zeros",
        cache_grid=True,
    )
    steps = M.Compose([warp, M.RandFlipd(both, 0.5, 0), M.RandFlipd(both, 0.5, 1)])

    def augment(batch):
        samples = [
            steps({name: batch[name][i] for name in both}) for i in range(len(batch["mask"]))
        ]
        image, mask = (torch.stack([torch.as_tensor(s[name]) for s in samples]) for name in both)
        return {"image": standardize(jitter(image / 255)), "mask": mask.to(torch.uint8)}

    return augment


def with_viscy():
    """It works on volumes, so tiles get a depth of one. It interpolates the mask."""
    import viscy_transforms as V

    both, jitter = ["image", "mask"], K.ColorJitter(*JITTER)
    steps = [
        V.BatchedRandAffined(
            both, prob=1, rotate_range=(math.pi, 0, 0), scale_range=SCALE, isotropic_scale=True
        ),
        V.BatchedCenterSpatialCropd(both, (1, *CROP)),
        V.BatchedRandFlipd(both, spatial_axes=(1, 2), prob=0.5),
    ]

    def augment(batch):
        batch = {name: tensor[:, :, None].float() for name, tensor in batch.items()}
        for step in steps:
            batch = step(batch)
        image = standardize(jitter(batch["image"][:, :, 0] / 255))
        return {"image": image, "mask": batch["mask"][:, :, 0].round().to(torch.uint8)}

    return augment


def with_albumentations(batch):
    """It gets the tiles with their channels last, and its result stays so in memory."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for a release
    import albumentations as A
    import cv2

    cv2.setNumThreads(1)  # each core has a sample of its own
    steps = A.Compose(
        [
            A.Affine(scale=SCALE, rotate=(-180, 180), keep_ratio=True, p=1),
            A.CenterCrop(*CROP),
            A.HorizontalFlip(),
            A.VerticalFlip(),
            A.ColorJitter(*JITTER, p=1),
            A.Normalize(normalization="image_per_channel"),
        ]
    )
    images = batch["image"].permute(0, 2, 3, 1).contiguous().numpy()
    masks = batch["mask"][:, 0].numpy()

    def augment(_):
        samples = timing.side_by_side(lambda i, m: steps(image=i, mask=m), images, masks)
        image, mask = (torch.from_numpy(np.stack([s[name] for s in samples])) for name in batch)
        return {"image": image.permute(0, 3, 1, 2), "mask": mask[:, None]}

    return augment


def alike(results):
    """Standardized images all have the same statistics, so the masks are what tells."""
    transforms.alike({name: batch["image"] + 1 for name, batch in results.items()})
    transforms.alike({name: batch["mask"].float() for name, batch in results.items()})


def tiles2d(device, rounds):
    field = stores.image((3 * BATCH, 320, 320), np.random.default_rng(0), photons=110)
    image = torch.from_numpy(field.clip(0, 255).astype(np.uint8)).view(-1, 3, 320, 320).to(device)
    batch = {"image": image, "mask": (image[:, :1] > 110).to(torch.uint8)}
    peers = {
        "kornia": with_kornia,
        "kornia compiled": with_compiled_kornia,
        "MONAI": with_monai,
        "viscy-transforms": with_viscy,
    }
    if device == "cpu":
        peers["albumentations"] = lambda: with_albumentations(batch)
    contenders = {"gpuload": T.compile(recipe()), **timing.available(peers)}
    return timing.summary(timing.race(contenders, lambda: batch, alike, device, rounds))
