"""Resized crops, repeated views, targets on other grids, vectors, tuples and `T.apply`."""

import re
from pathlib import Path

import kornia
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as nn
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import positions

KEYS = gl.random.keys(4, 0)
IMAGE = torch.rand(4, 3, 24, 24, generator=torch.Generator().manual_seed(0))
WARPS = {
    "exact": [T.random_flip((-2, -1)), T.random_quarter_turn(), T.random_crop((16, 16))],
    "affine": [T.random_affine(180, [(0.9, 1.1), (0.9, 1.1)], shear=9), T.center_crop((8, 8))],
    "elastic": [T.random_elastic(1, 40, axes=(-2, -1)), T.center_crop((12, 12))],
    "resized": [T.random_resized_crop((20, 20), (0.3, 0.5)), T.center_crop((8, 8))],
}


def traced(transform):
    return T.compile(transform, backend="eager")


def test_a_resized_crop_is_a_crop_and_a_resize():
    step = T.random_resized_crop((30, 28), antialias=False)
    drawn = {name.split("/")[1]: v.int().tolist() for name, v in T.drawn(step, IMAGE, KEYS).items()}
    for i, result in enumerate(step(IMAGE, KEYS)):
        crop = IMAGE[i, :, drawn["start_y"][i] :, drawn["start_x"][i] :]
        crop = crop[None, :, : drawn["height"][i], : drawn["width"][i]]
        expected = nn.interpolate(crop, (30, 28), mode="bilinear")[0]
        assert_close(result[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3])


def test_resized_crops_stay_inside_and_cover_their_ranges():
    step, keys = T.random_resized_crop(4, (0.1, 0.4), (0.5, 2)), gl.random.keys(2000, 1)
    drawn = T.drawn(step, torch.zeros(2000, 1, 90, 120), keys)
    height, width, y, x = (
        drawn[f"random_resized_crop/{n}"] for n in ("height", "width", "start_y", "start_x")
    )
    assert (y.min(), x.min(), (y + height).max(), (x + width).max()) == (0, 0, 90, 120)
    assert (height * width / 10800).mean() == pytest.approx(0.25, abs=0.01)
    assert (width / height).log().mean() == pytest.approx(0, abs=0.03)
    narrow = T.drawn(T.random_resized_crop(4, 0.9, 1), torch.zeros(4, 1, 10, 99), KEYS)
    assert narrow["random_resized_crop/width"].tolist() == [10] * 4


def test_a_resized_crop_is_anti_aliased():
    stripes = (torch.arange(99) % 2).expand(4, 1, 99, 99)
    assert T.random_resized_crop(20, (0.5, 1))(stripes, KEYS).std() < 0.02


@pytest.mark.parametrize("depth", [(), (3,)])
def test_a_resized_crop_smooths_as_scipy_does(depth):
    image = torch.rand(4, 1, *depth, 60, 70, generator=torch.Generator().manual_seed(0))
    step = T.random_resized_crop((9, 14), (0.05, 1))
    drawn = {name.split("/")[1]: v.numpy() for name, v in T.drawn(step, image, KEYS).items()}
    for i, result in enumerate(step(image, KEYS)):
        ratios = np.array([drawn["height"][i] / 9, drawn["width"][i] / 14])
        starts = np.array([drawn["start_y"][i], drawn["start_x"][i]])
        at = (np.indices((9, 14)).T + 0.5) * ratios + starts - 0.5
        for plane, ours in zip(image[i].view(-1, 60, 70), result.view(-1, 9, 14), strict=True):
            smooth = ndimage.gaussian_filter(plane.numpy(), (ratios - 1).clip(0) / 2)
            expected = ndimage.map_coordinates(smooth, at.T, order=1, mode="nearest")
            np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_threshold_makes_invert_solarize():
    expected = kornia.enhance.solarize(IMAGE, 0.4)
    assert_close(T.random_invert(1, threshold=0.4)(IMAGE, KEYS), expected)


@pytest.mark.parametrize("count", [1, 4])
def test_repeats_inside_views(count):
    crop = T.random_resized_crop(8)
    pipeline = T.views(whole=T.random_flip(), local=T.repeat(crop, 3))
    batch = {"image": positions((24, 24), count) + 100 * torch.arange(count).view(-1, 1, 1, 1)}
    result = pipeline(batch | {"class": KEYS[:count]}, KEYS[:count])
    assert (len(result["whole_image"]), len(result["class"])) == (count, count)
    assert (result["local_image"][:, 0, 0, 0] // 100).tolist() == np.arange(count).repeat(
        3
    ).tolist()
    assert len(result["local_image"][:3].unique(dim=0)) == 3
    assert_close(traced(pipeline)(batch | {"class": KEYS[:count]}, KEYS[:count]), result)


@pytest.mark.parametrize("name", WARPS)
@pytest.mark.parametrize("factor", [2, 3, 0.5])
def test_a_target_at_another_resolution_follows(name, factor):
    """Both hold positions in the image's voxels."""
    target = (positions([int(24 * factor)] * 2) + 0.5) / factor - 0.5
    pipeline = T.compose(*WARPS[name], T.center_crop(4), images=["image", "target"])
    result = pipeline({"image": positions((24, 24)), "target": target}, KEYS)
    assert result["target"].shape[-1] == 4 * factor
    assert_close(*[nn.adaptive_avg_pool2d(each, 2) for each in result.values()], atol=0.03, rtol=0)


def test_a_finer_target_is_moved_exactly_up_to_its_border():
    fine = IMAGE.repeat_interleave(2, 2).repeat_interleave(2, 3)
    steps = T.random_flip(), T.random_affine(degrees=(0, 0)), T.pad(by=2)
    pipeline = T.compose(*steps, images=["image", "fine"], masks="mask")
    result = traced(pipeline)({"image": IMAGE, "fine": fine, "mask": fine[:, 0] > 0.5}, KEYS)
    assert_close(result["fine"], result["image"].repeat_interleave(2, 2).repeat_interleave(2, 3))
    assert result["mask"].equal(result["fine"][:, 0] > 0.5)


@pytest.mark.parametrize("name", WARPS)
def test_a_target_without_z_follows(name):
    volume, mask = IMAGE[:, :, None].expand(-1, -1, 5, -1, -1), IMAGE[:, :1] > 0.5
    batch = {"image": volume, "plane": IMAGE, "slice": volume[:, :, :1], "bare": mask[:, 0]}
    batch |= {"mask": mask, "deep": mask.expand(-1, 5, -1, -1)}
    roles = {"images": ["image", "plane", "slice"], "masks": ["mask", "bare", "deep"]}
    result = T.compose(*WARPS[name], T.random_flip(0), **roles)(batch, KEYS)
    assert_close(result["plane"], result["image"][:, :, 2])
    assert_close(result["slice"], result["image"][:, :, 2:3])
    assert result["mask"].equal(result["deep"][:, 2:3])
    assert result["bare"].equal(result["deep"][:, 2])


@pytest.mark.parametrize(
    ("step", "shape", "message"),
    [
        (T.random_affine([9, 9, 9]), (24, 24), "tilts or bends"),
        (T.random_flip(), (5, 20, 20), "whole factor"),
        (T.random_flip(), (5, 12, 48), "whole factor"),
        (T.center_crop((7, 7)), (5, 12, 12), "another shape than the image"),
    ],
)
def test_a_target_that_cannot_follow_is_refused(step, shape, message):
    batch = {"image": torch.zeros(4, 1, 5, 24, 24), "target": torch.zeros(4, 1, *shape)}
    with pytest.raises(ValueError, match=message):
        T.compose(step, images=["image", "target"])(batch, KEYS)


@pytest.mark.parametrize("name", [*WARPS, "mirrored"])
def test_flows_still_point_at_their_centre(name):
    steps = WARPS.get(name) or [T.pad(by=9, padding="reflection")]
    towards = 11.3 - positions((24, 24))
    batch = {
        "image": towards[:, :1] + 2 * towards[:, 1:],
        "flow": towards,
        "at": torch.full((4, 2), 11.3),
    }
    result = traced(T.compose(*steps, vectors="flow", points="at"))(batch, KEYS)
    flow = result["flow"]
    if name == "mirrored":
        assert_close(flow[:, 0, :9, 9:-9], -towards[:, 0, 1:10].flip(1))
        return
    expected = result["at"][..., None, None] - positions(flow.shape[2:])
    assert nn.cosine_similarity(flow, expected).quantile(0.02) > 0.99
    assert_close(flow.norm(dim=1), T.compose(*steps)(towards, KEYS).norm(dim=1))


def test_vectors_in_a_volume_turn_and_are_turned_back():
    towards = 9.5 - positions((20, 20, 20))
    pipeline = T.compose(T.random_affine([90, 90, 90]), T.random_flip(), images=[], vectors="flow")
    moved = pipeline({"flow": towards}, KEYS)
    back = T.invert(pipeline)(moved, KEYS)
    for each in (moved, back):
        assert_close(
            *[v[..., 7:13, 7:13, 7:13] for v in (each["flow"], towards)], atol=1e-3, rtol=0
        )


def test_tuples_and_collate_functions_that_make_several_samples():
    dataset = [(image, image[0] > 0.5, "text") for image in IMAGE]
    pipeline = T.compose(T.random_crop(9), T.random_flip(), images=[0], masks=[1])

    def twice(items):
        return torch.utils.data.default_collate([item for item in items for _ in range(2)])

    for transform in (pipeline, traced(pipeline)):
        x, y, text = gl.Loader(dataset, 4, transform, collate_fn=twice, device="cpu").peek()
        assert y.equal(x[:, 0] > 0.5)
        assert len(x.unique(dim=0)) == len(text) == 8
    x, classes = T.repeat(T.random_flip(), 2)((IMAGE, torch.arange(4)), KEYS)
    assert (len(x), classes.tolist()) == (8, [0, 0, 1, 1, 2, 2, 3, 3])


def test_apply_draws_once_for_all_entries():
    step = T.apply(kornia.enhance.adjust_brightness, draw={"factor": (0, 0.5)})
    result = T.compose(step, images=["a", "b"])({"a": IMAGE, "b": IMAGE}, KEYS)
    factor = T.drawn(T.compose(step), IMAGE, KEYS)["0.apply/factor"]
    assert len(factor.unique()) == 4
    for each in result.values():
        assert_close(each, (IMAGE + factor.view(-1, 1, 1, 1)).clamp(0, 1))


def test_apply_moves_masks_without_mixing_labels():
    step = T.apply(kornia.geometry.rotate, draw={"angle": (-30, 30)}, moves=True)
    pipeline = T.compose(step, masks="mask", valid="valid")
    batch = {"image": IMAGE, "mask": (IMAGE[:, 0] * 4).long() * 2**40}
    result = traced(pipeline)(batch, KEYS)
    angles = T.drawn(pipeline, batch, KEYS)["0.apply/angle"]
    assert_close(result["image"], kornia.geometry.rotate(IMAGE, angles))
    for i, angle in enumerate(angles.tolist()):
        expected = ndimage.rotate(
            batch["mask"][i], angle, reshape=False, order=0, mode="grid-constant"
        )
        assert (result["mask"][i].numpy() == expected).mean() > 0.995
    assert 0.8 < result["valid"].float().mean() < 1
    with pytest.raises(ValueError, match="cannot follow apply"):
        T.invert(pipeline)
    shift = T.apply(kornia.geometry.translate, draw={"translation": [(2, 2), (0, 0)]}, moves=True)
    assert_close(shift(IMAGE, KEYS)[..., 2:], IMAGE[..., :-2])


def test_the_gamma_of_the_manuals_dynaclr_chain_is_viscys():
    viscy = pytest.importorskip("viscy_transforms")
    page = (Path(__file__).parents[2] / "docs/from-viscy.md").read_text()
    step = eval(re.search(r"T\.random_gamma\(.*\)", page)[0])
    patches = torch.randn(16, 1, 4, 9, 11, generator=torch.Generator().manual_seed(0))
    keys = gl.random.keys(16, 0)
    drawn = T.drawn(step, patches, keys)
    gammas = torch.where(drawn["random_gamma/applied"], drawn["random_gamma/gamma"], 1)
    assert gammas.min() < 0.9 < 1.1 < gammas.max()
    expected = [
        viscy.BatchedRandAdjustContrast(gamma, prob=1)(patch)
        for patch, gamma in zip(patches.split(1), gammas.tolist(), strict=True)
    ]
    assert_close(step(patches, keys), torch.cat(expected), atol=1e-4, rtol=0)
