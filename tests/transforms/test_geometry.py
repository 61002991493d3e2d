"""Warps against SciPy, and masks that follow them."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import each_image, make_batch


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("angle", [30, -100])
def test_rotation_matches_scipy(ndim, angle, real_device):
    batch = make_batch(ndim)
    step = T.compose(T.random_affine((angle, angle)), masks=["mask"])
    result = step(make_batch(ndim, device=real_device))

    def rotate(order):
        return lambda x: ndimage.rotate(
            x, angle, (-2, -1), False, order=order, mode="grid-constant"
        )

    assert_close(result["image"].cpu(), each_image(rotate(1), batch["image"]), atol=2e-3, rtol=0)
    wrong = result["mask"].cpu() != each_image(rotate(0), batch["mask"][:, None])[:, 0]
    assert wrong.float().mean() < 0.005  # only at exact ties


@pytest.mark.parametrize(
    ("scale", "factors"),
    [
        ((1.3, 1.3), [1.3] * 3),
        ([0.8, (1.2, 1.2), 1.5], [0.8, 1.2, 1.5]),
        ([(2, 2), (0.5, 0.5)], [1, 2, 0.5]),
    ],
)
def test_affine_flip_and_crop_match_scipy(scale, factors):
    image = make_batch()["image"]
    step = T.compose(
        T.random_affine((25, 25), scale), T.random_flip((0, -1), p=1), T.center_crop((4, 7, 10))
    )
    cos, sin = np.cos(np.radians(25)), np.sin(np.radians(25))
    matrix = np.diag(np.divide(1, factors)) @ [[1, 0, 0], [0, cos, sin], [0, -sin, cos]]
    centre = (np.array(image.shape[2:]) - 1) / 2

    def reference(volume):
        warped = ndimage.affine_transform(
            volume, matrix, centre - matrix @ centre, order=1, mode="grid-constant"
        )
        return warped[::-1, :, ::-1][0:4, 2:9, 2:12]

    assert_close(step(image), each_image(reference, image), atol=2e-3, rtol=0)


def test_neighbouring_warps_resample_once_even_when_nested():
    image = make_batch()["image"]
    there, back = T.random_affine((40, 40)), T.random_affine((-40, -40))
    assert_close(T.compose(there, T.compose(back))(image), image, atol=5e-3, rtol=0)
    assert (T.compose(there, T.random_gain(1), back)(image) - image).abs().mean() > 10


def test_angles_and_scales_are_drawn_from_their_ranges():
    position = torch.stack(torch.meshgrid(*[torch.arange(-4.0, 5)] * 3, indexing="ij"))
    warped = T.random_affine(60, (0.5, 2))(
        position.expand(500, -1, -1, -1, -1), gl.random.keys(500, 0)
    )
    y, x = warped[:, 1, 4, 4, 5], warped[:, 2, 4, 4, 5]
    angle, scale = torch.rad2deg(torch.atan2(y, x)), 1 / torch.hypot(y, x)
    assert_close(
        angle.quantile(torch.tensor([0, 0.5, 1])), torch.tensor([-60.0, 0, 60]), atol=6, rtol=0
    )
    assert_close(
        scale.quantile(torch.tensor([0, 0.5, 1])), torch.tensor([0.5, 1.25, 2]), atol=0.08, rtol=0
    )
    assert_close(1 / warped[:, 0, 5, 4, 4], scale, atol=1e-4, rtol=0)


def test_uint16_is_flipped_exactly():
    image = torch.tensor([0, 32768, 65535], dtype=torch.uint16).view(1, 1, 1, 3)
    assert T.random_flip(-1, p=1)(image).flatten().tolist() == [65535.0, 32768.0, 0.0]


def test_nan_and_infinity_do_not_spread_where_nothing_is_interpolated():
    image = make_batch()["image"]
    image[:, :, 2, 5, 5], image[:, :, 0, 0, 0] = torch.nan, torch.inf
    step = T.compose(T.random_affine(30, (0.5, 2), p=0), T.random_flip(p=1))
    assert_close(step(image), image.flip(2, 3, 4), rtol=0, atol=0, equal_nan=True)


def test_random_crop_reaches_every_position_and_is_a_slice():
    image = torch.arange(5 * 6.0).view(1, 1, 5, 6).expand(400, 1, 5, 6)
    crops = T.random_crop((3, 3))(image, gl.random.keys(400, 0))
    assert set(crops[:, 0, 0, 0].tolist()) == {6 * y + x for y in range(3) for x in range(4)}
    assert ((crops - crops[:, :, :1, :1]) == image[:, :, :3, :3]).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint32, torch.int64, torch.float16])
def test_masks_keep_their_dtype_and_values(dtype):
    value = torch.tensor(2**31 + 1 if dtype in (torch.uint32, torch.int64) else 1).to(dtype)
    batch = {"image": torch.ones(2, 1, 9, 9), "mask": value.expand(2, 2, 9, 9)}
    step = T.compose(T.compose(T.random_affine((45, 45)), T.random_noise(1)), masks=["mask"])
    mask = step(batch)["mask"]
    assert (mask.dtype, mask.shape) == (dtype, (2, 2, 9, 9))
    assert set(mask.flatten().tolist()) == {0, value.item()}


def test_image_and_mask_stay_aligned():
    blocks = torch.randint(1, 9, (1, 1, 5, 5), generator=torch.Generator().manual_seed(0))
    mask = blocks.repeat_interleave(8, 2).repeat_interleave(8, 3).expand(100, -1, -1, -1)
    steps = T.random_affine(180, (0.7, 1.4)), T.random_flip(), T.random_crop((24, 24))
    result = T.compose(*steps, masks=["mask"])(
        {"image": mask, "mask": mask}, gl.random.keys(100, 0)
    )
    agree = (result["image"] - result["mask"]).abs() < 1e-4
    assert agree.float().mean((1, 2, 3)).min() > 0.65  # the rest lies on the borders of blocks


def test_on_moves_only_the_named_entries():
    batch = make_batch()
    for name, other in (("image", "mask"), ("mask", "image")):
        result = T.compose(T.random_flip(-1, p=1, on=name), masks=["mask"])(batch)
        assert_close(result[name].float(), batch[name].float().flip(-1))
        assert_close(result[other], batch[other])


def test_resample_takes_any_positions():
    image = make_batch()["image"]
    coords = torch.rand(4, 6, 7, 8, 3, generator=torch.Generator().manual_seed(0)) * 18 - 2
    expected = [
        [
            ndimage.map_coordinates(c, at.movedim(-1, 0), order=1, mode="grid-constant")
            for c in sample
        ]
        for sample, at in zip(image, coords, strict=True)
    ]
    assert_close(
        T.functional.resample(image, coords), torch.tensor(np.array(expected)), atol=1e-3, rtol=0
    )
