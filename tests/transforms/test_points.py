"""Boxes bound what they bounded, and ragged points and boxes move with their own sample."""

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import CountingBackend, swirl, unswirl

KEYS = gl.random.keys(3, 0)
ROLES = {"points": "points", "boxes": "boxes"}
WARPS = {
    "affine": T.compose(T.random_flip(), T.random_affine(180, (0.7, 1.3), shear=10)),
    "elastic": T.compose(T.random_elastic(1, 24), T.random_affine(30)),
    "swirl": T.warp(swirl, unswirl, axes=(-2, -1), strength=(1, 2)),
}


@pytest.mark.parametrize("undo", [False, True])
@pytest.mark.parametrize("shape", [(40, 48), (12, 40, 48)])
@pytest.mark.parametrize("name", WARPS)
def test_a_box_is_the_tightest_around_its_content(name, shape, undo):
    box = torch.tensor([[2.0, 18, 6], [9, 31, 40]])[:, -len(shape) :]
    content = torch.cartesian_prod(*[torch.linspace(a, b, 4 + int(b - a)) for a, b in box.T])
    batch = {
        "image": torch.zeros(3, 1, *shape),
        "points": content.expand(3, -1, -1),
        "boxes": box.expand(3, 1, -1, -1),
    }
    step = T.compose(WARPS[name], **ROLES)
    moved = (T.invert(step) if undo else step)(batch, KEYS)
    low, high = moved["boxes"][:, 0].unbind(1)
    slack = torch.stack([moved["points"].amin(1) - low, high - moved["points"].amax(1)])
    assert slack.min() > -0.01
    assert slack.max() < (1e-3 if name == "affine" else 0.6)


def test_boxes_follow_a_resize_and_a_projection_and_padding_stays_nan():
    boxes = torch.tensor([[[0.5, -0.5, 1.5], [2.5, 3.5, 7.5]], [[torch.nan] * 3] * 2])[None]
    step = T.compose(T.resize((8, 4)), T.project_z(keepdim=True), boxes="boxes")
    moved = step({"image": torch.zeros(1, 1, 4, 4, 8), "boxes": boxes})["boxes"]
    assert moved[0, 0].tolist() == [[-0.5, -0.5, 0.5], [0.5, 7.5, 3.5]]
    assert moved[0, 1, :, 1:].isnan().all()


def ragged_batch(lengths, *others):
    generator = torch.Generator().manual_seed(sum(lengths))

    def sample(length):
        points = torch.rand(length, 2, generator=generator) * 8
        rows = {"points": points, "boxes": torch.stack([points, points + 3], 1)}
        image = torch.rand(1, 12, 12, generator=generator)
        return {"image": image, **rows, **dict.fromkeys(others, points[:, 0])}

    source = gl.map(list(map(sample, lengths)), dict, ragged=["points", "boxes", *others])
    return gl.Loader(source, len(lengths), device="cpu").peek()


def assert_moved_as_if_alone(step, batch, result, view="", count=1):
    """Compare with each sample in a batch of its own, whose points are stacked."""
    ptr = result.get(view + "ptr", result["ptr"])
    samples = result.get(view + "batch", result["batch"])
    assert torch.equal(samples, torch.repeat_interleave(ptr.diff()))
    for i in range(len(batch["image"])):
        alone = {name: batch[name][batch["batch"] == i][None] for name in ROLES}
        expected = step(alone | {"image": batch["image"][i : i + 1]}, KEYS[i : i + 1])
        for name in ROLES:
            rows = result[view + name][ptr[i * count] : ptr[(i + 1) * count]]
            assert_close(rows, expected[view + name].flatten(0, 1), atol=1e-4, rtol=0)


def shift(batch, keys):
    return batch | {"points": batch["points"] + 1}


STEPS = {
    "p": T.compose(T.random_affine(90, p=0.5), T.compose(T.random_quarter_turn(), p=0.6)),
    "one_of": T.one_of(T.random_transpose(p=1), T.random_zoom((0.5, 2)), shift),
    "crops": T.compose(T.random_weighted_crop(8, "image"), T.random_resized_crop(6)),
    "bending": T.compose(WARPS["elastic"], WARPS["swirl"]),
}


@pytest.mark.parametrize("lengths", [(2, 0, 3), (0, 3, 0), (0, 0, 0)])
@pytest.mark.parametrize("name", STEPS)
def test_ragged_rows_move_with_their_own_sample(name, lengths):
    step, batch = T.compose(STEPS[name], **ROLES), ragged_batch(lengths)
    assert_moved_as_if_alone(step, batch, step(batch, KEYS))


@pytest.mark.parametrize("lengths", [(2, 0, 3), (1, 2, 0)])
def test_repeats_and_views_keep_rows_with_their_samples(lengths):
    warp, batch = T.compose(WARPS["affine"], **ROLES), ragged_batch(lengths)
    views = T.views(a=warp, b=T.repeat(warp, 2))
    cases = [(T.repeat(warp, 2), "", 2), (views, "a_", 1), (views, "b_", 2)]
    for step, view, count in [*cases, (T.repeat(T.views(a=warp), 3), "a_", 3)]:
        assert_moved_as_if_alone(step, batch, step(batch, KEYS), view, count)
    assert_close(T.invert(warp)(warp(batch, KEYS), KEYS)["points"], batch["points"])


def test_an_entry_that_shapes_cannot_place_needs_ragged():
    batch = ragged_batch((1, 2, 0), "scores")
    with pytest.raises(ValueError, match=r"whether 'scores' is ragged.*ragged="):
        T.repeat(T.compose(T.random_flip(), **ROLES), 2)(batch)
    told = T.compose(T.random_flip(-1, p=1), **ROLES, ragged=["points", "boxes", "scores"])
    for step, view in [(T.repeat(told, 2), ""), (T.views(a=T.repeat(told, 2)), "a_")]:
        result = step(batch)
        assert result[view + "batch"].tolist() == [0, 1, 2, 2, 3, 3]
        assert_close(result[view + "scores"], result[view + "points"][:, 0])


def test_stacked_points_and_ragged_sets_of_points_share_a_batch():
    batch = ragged_batch((1, 2, 0))
    batch["points"] = batch["boxes"].clone()  # two points for each sample
    step = T.compose(T.random_flip(), points=["points", "boxes"], ragged="boxes")
    result, flipped = step(batch, KEYS), T.drawn(step, batch, KEYS)["0.random_flip/flipped_x"]
    assert flipped.tolist() != flipped[batch["batch"]].tolist()
    for name, chosen in [("points", flipped), ("boxes", flipped[batch["batch"]])]:
        x = batch[name][..., 1]
        assert_close(result[name][..., 1], torch.where(chosen[:, None], 11 - x, x))


def test_one_graph_serves_every_total():
    step, backend = T.compose(T.random_flip(-1), **ROLES), CountingBackend()
    compiled = T.compile(step, backend=backend)
    for lengths in [
        (0, 3, 0),
        (2, 0, 5),
        (1, 1, 2),
        (0, 1, 0),
        (0, 0, 0),
        (1, 1),
        (4, 2),
        (3,),
        (5,),
    ]:
        batch, keys = ragged_batch(lengths), KEYS[: len(lengths)]
        assert_close(compiled(batch, keys), step(batch, keys))
    assert len(backend.graphs) == 2  # the second is for batches of one sample
