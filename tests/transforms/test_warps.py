"""Padding, 3D rotation, elastic, resizing, points and inverses, against SciPy and NumPy."""

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage, stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import each_image, make_batch, positions

KEYS = gl.random.keys(4, 0)


def exactly(*values):
    return [(value, value) for value in values]


@pytest.mark.parametrize(("about", "plane"), [(0, (1, 2)), (1, (0, 2)), (2, (0, 1))])
def test_rotation_about_each_axis_matches_scipy(about, plane):
    image = make_batch()["image"]
    result = T.random_affine(exactly(*np.eye(3)[about] * 35))(image)
    expected = each_image(
        lambda x: ndimage.rotate(x, 35, plane, False, order=1, mode="grid-constant"), image
    )
    assert_close(result, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("padding", "mode"),
    [("constant", "grid-constant"), ("border", "nearest"), ("reflection", "mirror")],
)
def test_a_full_affine_with_spacing_matches_scipy(padding, mode):
    batch, spacing = make_batch(), np.diag([2.5, 1, 1.2])
    batch["mask"] = batch["mask"].to(torch.int16)
    step = T.random_affine(
        exactly(0, 20, 0),
        exactly(1.1, 0.4, 0.5),
        exactly(10, 0, -15),
        exactly(0.3, -2, 4.2),
        spacing=spacing.diagonal(),
        padding=padding,
        fill=7,
        mask_fill=-1,
    )
    cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
    x_with_y, y_with_z = np.eye(3), np.eye(3)
    x_with_y[2, 1], y_with_z[1, 0] = np.tan(np.radians([10, -15]))
    forward = (
        [[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]] @ y_with_z @ x_with_y @ np.diag([1.1, 0.4, 0.5])
    )
    matrix = np.linalg.inv(np.linalg.inv(spacing) @ forward @ spacing)
    centre = (np.array(batch["image"].shape[2:]) - 1) / 2
    offset = centre - matrix @ np.add(centre, [0.3, -2, 4.2])

    def reference(order, fill):
        return lambda x: ndimage.affine_transform(
            x, matrix, offset, order=order, mode=mode, cval=fill
        )

    result = T.compose(step, masks="mask", valid="valid")(batch)
    assert_close(result["image"], each_image(reference(1, 7), batch["image"]), atol=3e-3, rtol=0)
    assert_close(result["mask"], each_image(reference(0, -1), batch["mask"][:, None])[:, 0])
    inside = ndimage.affine_transform(
        np.ones(batch["mask"].shape[1:]), matrix, offset, order=0, mode="grid-constant"
    )
    assert_close(result["valid"], torch.tensor(inside > 0).expand(4, 1, -1, -1, -1))


@pytest.mark.parametrize(
    ("padding", "mode"), [("constant", "constant"), ("border", "edge"), ("reflection", "reflect")]
)
def test_pad_matches_numpy_and_never_reveals_what_was_cropped(padding, mode):
    image = make_batch(2)["image"]
    result = T.compose(
        T.center_crop((4, 5)), T.pad((20, 1), by=1, multiple=(1, 4), padding=padding)
    )(image)
    assert np.array_equal(
        result, np.pad(image[..., 4:8, 5:10], [(0, 0), (0, 0), (8, 8), (1, 2)], mode)
    )


def test_each_padding_keeps_its_own_fill():
    steps = (
        T.pad(by=2, fill=5, mask_fill=3),
        T.random_affine(translate=exactly(0, 3), fill=9, mask_fill=4),
    )
    batch = {"image": torch.ones(1, 1, 3, 3), "mask": torch.ones(1, 3, 3, dtype=torch.uint8)}
    result = T.compose(*steps, masks="mask")(batch)
    assert result["image"][0, 0, 3].tolist() == [9, 9, 9, 5, 5, 1, 1]
    assert result["mask"][0, 3].tolist() == [4, 4, 4, 3, 3, 1, 1]


@pytest.mark.parametrize(("fill", "mask_fill"), [(9, 3), (5, 4), (9, 4), (5, 3)])
def test_fused_warps_keep_their_own_fills(fill, mask_fill):
    first = T.random_affine(translate=exactly(0, 1), fill=5, mask_fill=3)
    second = T.random_affine(translate=exactly(0, 2), fill=fill, mask_fill=mask_fill)
    batch = {"image": torch.ones(1, 1, 2, 5), "mask": torch.ones(1, 2, 5, dtype=torch.uint8)}
    step = T.compose(first, second, masks="mask")
    for result in (step(batch), T.compile(step, backend="eager")(batch)):
        assert result["image"][0, 0, 0].tolist() == [fill, fill, 5, 1, 1]
        assert result["mask"][0, 0].tolist() == [mask_fill, mask_fill, 3, 1, 1]


def test_the_kernels_refuse_an_unknown_padding():
    for kernel in (T.functional.resample, T.functional.resample_nearest):
        with pytest.raises(ValueError, match="wrap"):
            kernel(torch.ones(1, 1, 2, 2), torch.zeros(1, 2, 2, 2), "wrap")


def test_the_valid_mask_is_carried_through_separate_warps():
    steps = T.pad(by=1), T.random_gain(1), T.random_affine(translate=exactly(1, 0))
    result = T.compose(*steps, valid="valid")({"image": torch.ones(1, 1, 3, 3)})
    assert_close(result["valid"], result["image"] > 0)


def test_a_nan_position_reads_nothing_wild():
    coords = torch.full((4, 2, 2, 2), torch.nan)
    assert (T.functional.resample(make_batch(2)["image"], coords) == 0).all()
    assert (T.functional.resample_nearest(make_batch(2)["image"], coords) == 0).all()


def test_a_sheared_mask_in_a_nested_compose_keeps_its_labels():
    result = T.compose(T.compose(T.random_affine(shear=(20, 30))), masks="mask")(make_batch())
    assert set(result["mask"].unique().tolist()) == {0, 10}


def test_quarter_turns_and_transposes_match_numpy():
    image, keys = make_batch(size=200)["image"][..., :12], gl.random.keys(200, 0)
    step = T.random_quarter_turn()
    turns = T.drawn(step, image, keys)["random_quarter_turn/turns"]
    assert stats.chisquare(turns.bincount()).pvalue > 0.001
    assert np.array_equal(
        step(image, keys),
        [np.rot90(x, k, (-2, -1)) for x, k in zip(image.numpy(), turns.tolist(), strict=True)],
    )
    assert_close(T.random_transpose(p=1)(image), image.mT)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(5, 4, 31), (2, 25, 6)])
def test_resize_matches_scikit_image(size, antialias):
    batch = make_batch()
    result = T.compose(T.resize(size, antialias=antialias), masks="mask")(batch)
    expected = each_image(
        lambda x: skimage.transform.resize(
            x, size, 1, "symmetric", clip=False, anti_aliasing=antialias
        ),
        batch["image"],
    )
    assert_close(result["image"], expected, atol=2e-3, rtol=0)
    nearest = torch.nn.functional.interpolate(
        batch["mask"][:, None].float(), size, mode="nearest-exact"
    )
    assert_close(result["mask"].float(), nearest[:, 0])


def test_shrinking_removes_a_pattern_too_fine_to_keep():
    stripes = (torch.arange(63) % 2).float().expand(4, 1, 63, 63)
    for shrink in (
        lambda a: T.zoom(1 / 3, antialias=a),
        lambda a: T.random_zoom(1 / 3, antialias=a),
    ):
        smooth, aliased = (
            T.compose(T.random_quarter_turn(), shrink(a), T.center_crop(12))(stripes, KEYS)
            for a in (True, False)
        )
        assert smooth.std() < 0.05 < 0.2 < aliased.std()
    turned = T.compose(T.random_transpose(p=1), T.resize((21, 63)), T.center_crop(12))(stripes)
    assert turned.std() < 0.05


def test_elastic_is_a_smooth_field_of_the_stated_size_and_matches_scipy():
    shape, keys = (96, 80), gl.random.keys(60, 0)
    step = T.random_elastic(1.5, 32, padding="border")
    source = step(positions(shape, 60), keys)
    shift = (source - positions(shape, 60))[..., 8:-8, 8:-8]
    assert shift.square().mean().sqrt() == pytest.approx(1.5, rel=0.05)
    slope = (shift.diff(dim=2).square().mean() + shift.diff(dim=3).square().mean()).sqrt()
    assert slope == pytest.approx(1.5 * 2 * np.pi / 32, rel=0.05)
    assert abs(np.corrcoef(shift[:, 0].flatten(), shift[:, 1].flatten())[0, 1]) < 0.05
    image = torch.rand(1, 1, *shape, generator=torch.Generator().manual_seed(0))
    expected = ndimage.map_coordinates(image[0, 0], source[0], order=1, mode="nearest")
    np.testing.assert_allclose(step(image, keys[:1])[0, 0], expected, atol=1e-4)


def test_elastic_in_the_plane_bends_every_slice_alike():
    source = T.random_elastic(1, 16, axes=(-2, -1), padding="border")(positions((3, 20, 20)), KEYS)
    assert_close(source[:, 0], positions((3, 20, 20))[:, 0])
    assert_close(source[:, 1:, 0], source[:, 1:, 2])


def test_weighted_crops_follow_their_weights():
    weights = torch.zeros(900, 1, 20, 30)
    weights[..., 8, 9], weights[..., 19, 0], weights[..., 3, 3], weights[..., 4, 4] = (
        3,
        1,
        -5,
        torch.nan,
    )
    weights[:100] = 0
    batch = {"image": positions((20, 30), 900), "weights": weights}
    step = T.compose(T.random_weighted_crop((5, 4), "weights"), images=["image", "weights"])
    corners = [tuple(c) for c in step(batch, gl.random.keys(900, 0))["image"][:, :, 0, 0].tolist()]
    assert set(corners[100:]) == {(6, 7), (15, 0)}
    assert stats.binomtest(corners[100:].count((6, 7)), 800, 0.75).pvalue > 0.001
    assert len(set(corners[:100])) > 70


def everything():
    return T.compose(
        T.pad(by=1),
        T.random_affine([30, 10, 10], (0.9, 1.2), 8, 1.5, spacing=(2, 1, 1), p=0.8),
        T.random_gain(1),
        T.one_of(T.random_flip(p=1), T.random_elastic(1, 30)),
        T.random_crop((24, 24)),
        T.random_quarter_turn(),
        T.resize((20, 30), antialias=False),
    )


def test_points_move_with_the_image():
    shape, keys = (16, 26, 28), gl.random.keys(12, 0)
    points = torch.rand(12, 5, 3, generator=torch.Generator().manual_seed(0)) * 4 + torch.tensor(
        [5.5, 10, 11]
    )
    result = T.compose(everything(), points="points")(
        {"image": positions(shape, 12), "points": points}, keys
    )
    found = [
        [ndimage.map_coordinates(c, moved.T, order=1) for c in image]
        for image, moved in zip(result["image"], result["points"], strict=True)
    ]
    assert (result["points"] - points).abs().mean() > 1
    np.testing.assert_allclose(np.transpose(found, (0, 2, 1)), points, atol=0.03)


def test_a_geometric_draw_can_be_undone():
    shape, keys = (16, 26, 28), gl.random.keys(12, 0)
    batch = {"image": positions(shape, 12), "points": torch.full((12, 3), 9.0)}
    forward = T.compose(everything(), points="points")
    back = T.invert(forward, shape, points="points", valid="seen")(forward(batch, keys), keys)
    core = (..., slice(6, 10), slice(9, 17), slice(10, 18))
    assert_close(back["image"][core], batch["image"][core], atol=0.05, rtol=0)
    assert_close(back["points"], batch["points"], atol=0.01, rtol=0)
    assert back["seen"][core].all()
    assert not back["seen"].all()


def test_flips_and_turns_are_undone_exactly_also_when_compiled():
    image = make_batch()["image"][..., :12]
    forward = T.compose(T.random_flip(), T.random_quarter_turn(), T.random_transpose())
    for back in (T.invert(forward), T.compile(T.invert(forward), backend="eager")):
        assert_close(back(forward(image, KEYS), KEYS), image, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("warp", "size", "tight"),
    [
        (T.random_affine(180, (0.9, 1.1)), (32, 32), True),
        (T.random_affine((5, 20), [(0.8, 1), (1, 2)], translate=[(-3, 1), 0]), (21, 40), True),
        (T.random_affine(scale=2, p=0.5), (9, 12), True),
        (T.random_affine([90, 20, 0], shear=10, spacing=(3, 1, 1)), (5, 12, 13), False),
        (T.compose(T.random_elastic(), T.random_quarter_turn()), (8, 20), False),
    ],
)
def test_read_size_leaves_no_empty_corner(warp, size, tight):
    keys = gl.random.keys(400, 0)

    def darkest(shape):
        return T.compose(warp, T.center_crop(size))(torch.ones(400, 1, *shape), keys).min()

    needed = T.read_size(T.compose(warp, T.center_crop(size)), size)
    assert darkest(needed) > 0.9999
    if tight and needed != size:
        assert darkest(np.maximum(np.subtract(needed, 4), size).tolist()) < 0.9999
