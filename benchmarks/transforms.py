"""Augmenting a batch, against viscy-transforms, kornia, MONAI, batchgeneratorsv2 and TorchIO.

Each library draws in its own way, so outputs are compared by shape and statistics. The tests
compare values with SciPy and NumPy.
"""

import math

import numpy as np
import torch

from benchmarks import stores, timing
from benchmarks.sizes import sized
from gpuload import transforms as T

SHAPE = sized((15, 256, 256), (15, 44, 44))
CROP = sized((15, 192, 192), (15, 32, 32))
SCALE, GAMMA, GAIN, STD = (0.9, 1.1), (0.8, 1.2), (0.75, 1.25), 0.1


def cells3d_recipe(crop=CROP):
    return T.compose(
        T.percentile_normalize(1, 99, clip=True),
        T.random_affine(degrees=180, scale=[SCALE] * 3),
        T.random_flip(),
        T.center_crop(crop),
        T.random_gamma(GAMMA),
        T.random_gain(GAIN),
        T.random_noise((0, STD)),
    )


def with_viscy(crop=CROP):
    import viscy_transforms as V

    on = ["image"]
    steps = [
        V.BatchedScaleIntensityRangePercentilesd(on, 1, 99, 0, 1, clip=True, channel_wise=True),
        V.BatchedRandAffined(on, prob=1, rotate_range=(math.pi, 0, 0), scale_range=[SCALE] * 3),
        V.BatchedRandFlipd(on, spatial_axes=(0, 1, 2), prob=0.5),
        V.BatchedCenterSpatialCropd(on, crop),
        V.BatchedRandAdjustContrastd(on, gamma=GAMMA, prob=1),
        V.BatchedRandScaleIntensityd(on, factors=GAIN[1] - 1, prob=1),
        V.BatchedRandGaussianNoised(on, prob=1, std=STD),
    ]

    def augment(image):
        batch = {"image": image}
        for step in steps:
            batch = step(batch)
        return batch["image"]

    return augment


def with_monai():
    """Per sample, as MONAI works. The warp goes straight to the cropped size."""
    import monai.transforms as M
    from monai.data import set_track_meta

    set_track_meta(False)
    reach = SCALE[1] - 1
    steps = M.Compose(
        [
            M.ScaleIntensityRangePercentiles(1, 99, 0, 1, clip=True, channel_wise=True),
            M.RandAffine(
                prob=1,
                rotate_range=(math.pi, 0, 0),
                scale_range=(reach,) * 3,
                spatial_size=CROP,
                padding_mode="zeros",
                cache_grid=True,
            ),
            *[M.RandFlip(0.5, axis) for axis in range(3)],
            M.RandAdjustContrast(1, GAMMA),
            M.RandScaleIntensity(GAIN[1] - 1, prob=1),
            M.RandGaussianNoise(1, std=STD),
        ]
    )
    return lambda image: torch.stack([torch.as_tensor(steps(sample)) for sample in image])


def with_kornia():
    """kornia's 3D augmentations, and plain torch for the steps that it has only in 2D."""
    import kornia.augmentation as K

    geometry = torch.nn.Sequential(
        K.RandomAffine3D(((0, 0), (0, 0), (-180, 180)), scale=(SCALE,) * 3, p=1),
        K.CenterCrop3D(CROP, p=1),
        K.RandomDepthicalFlip3D(p=0.5),
        K.RandomVerticalFlip3D(p=0.5),
        K.RandomHorizontalFlip3D(p=0.5),
    )

    def augment(image):
        def draw(low, high):
            return image.new_empty(len(image), 1, 1, 1, 1).uniform_(low, high)

        q = image.new_tensor([0.01, 0.99])
        low, high = torch.quantile(image.flatten(2), q, dim=2)[..., None, None, None]
        image = geometry(((image - low) / (high - low)).clamp_(0, 1))
        return image ** draw(*GAMMA) * draw(*GAIN) + draw(0, STD) * torch.randn_like(image)

    return augment


def with_batchgenerators():
    """The warp goes straight to the cropped size. NumPy finds percentiles sooner than torch."""
    from batchgeneratorsv2.transforms.intensity import brightness, gamma, gaussian_noise
    from batchgeneratorsv2.transforms.spatial import mirroring, spatial
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms

    def angle(dim, **_):
        return np.random.uniform(-math.pi, math.pi) if dim == 0 else 0

    warp = spatial.SpatialTransform(
        CROP, 0, random_crop=False, p_rotation=1, rotation=angle, p_scaling=1, scaling=SCALE
    )
    every_channel = {"p_per_channel": 1, "synchronize_channels": True}
    steps = ComposeTransforms(
        [
            warp,
            mirroring.MirrorTransform((0, 1, 2)),
            gamma.GammaTransform(GAMMA, p_invert_image=0, p_retain_stats=0, **every_channel),
            brightness.MultiplicativeBrightnessTransform(GAIN, **every_channel),
            gaussian_noise.GaussianNoiseTransform((0, STD), **every_channel),
        ]
    )

    def augment(sample):
        ends = np.percentile(sample.numpy(), [1, 99], axis=(1, 2, 3), keepdims=True)
        low, high = torch.from_numpy(ends).float()
        return steps(image=(sample - low).div_(high - low).clamp_(0, 1))["image"]

    return lambda image: torch.stack(timing.side_by_side(augment, image))


def import_torchio():
    import SimpleITK
    import torchio

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)  # each core has a sample of its own
    return torchio


def with_torchio():
    """Its percentiles are those of all channels together."""
    tio = import_torchio()
    steps = [
        tio.RescaleIntensity((0, 1), percentiles=(1, 99), copy=False),
        tio.RandomAffine(SCALE, degrees=(180, 0, 0), default_pad_value=0, copy=False),
        tio.CropOrPad(CROP, copy=False),
        tio.RandomFlip((0, 1, 2), copy=False),
        tio.RandomGamma(tuple(map(math.log, GAMMA)), copy=False),
        tio.Lambda(lambda sample: sample * np.random.uniform(*GAIN), copy=False),
        tio.RandomNoise(std=(0, STD), copy=False),
    ]
    augment = tio.Compose(steps)
    return lambda image: torch.stack(timing.side_by_side(augment, image))


def alike(results):
    ours = results["gpuload"]
    for name, result in results.items():
        assert result.shape == ours.shape, f"{name} gives {result.shape}, not {ours.shape}"
        for statistic in (torch.mean, torch.std):
            ratio = statistic(result) / statistic(ours)
            assert 0.7 < ratio < 1.4, f"the {statistic.__name__} of {name} is {ratio:.2f} of ours"


def cells3d_batch(device):
    rng = np.random.default_rng(0)
    volumes = np.stack([stores.image(SHAPE, rng) for _ in range(16)])
    return torch.from_numpy(volumes).view(8, 2, *SHAPE).to(device)


def cells3d(device, rounds, threads=None):
    images = cells3d_batch(device)
    peers = {"viscy-transforms": with_viscy, "kornia": with_kornia, "MONAI": with_monai}
    if device == "cpu":
        peers |= {"batchgeneratorsv2": with_batchgenerators, "TorchIO": with_torchio}
    contenders = {"gpuload": T.compile(cells3d_recipe()), **timing.available(peers)}
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        times = timing.race(
            contenders,
            lambda: images[torch.randperm(8)],
            alike,
            device,
            rounds,
        )
    finally:
        torch.set_num_threads(before)
    return timing.summary(times, threads=threads or before)


def cells3d_one_thread(device, rounds):
    return cells3d(device, rounds, threads=1)
