"""A step that would give a wrong result raises an error that names the remedy."""

import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from gpuload.common.names import is_mask_name
from tests.steps import swirl, unswirl

KEYS = gl.random.keys(4, 0)
IMAGE = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
BYTES, MASK = (IMAGE * 255).byte(), (IMAGE[:, :1] > 0.5).byte()
POINTS = IMAGE[:, 0, :, :2] * 7
RAGGED = {"batch": torch.tensor([0, 0, 3]), "ptr": torch.tensor([0, 2, 2, 2, 3])}
ROTATE = T.apply(lambda x: x.rot90(1, (2, 3)), moves=True)

MISTAKES = [
    (T.random_affine(30, on=["image", "mask"]), {"image": BYTES, "mask": MASK}, "masks="),
    (T.resize(4, on=["image", "y"]), {"image": IMAGE, "y": MASK}, "masks="),
    (T.resize(4, on="y"), {"y": MASK.long()}, "masks="),
    (T.resize(4, on="cell_labels"), {"cell_labels": MASK.float()}, "masks="),
    (T.random_flip(), {"image": IMAGE[:, None], "y": MASK}, "not 'y'.*masks=.*on="),
    (T.random_flip(), {"image": IMAGE, "y": MASK[..., ::2, ::2]}, "not 'y'"),
    (T.views(a=T.random_flip()), {"image": IMAGE, "at": POINTS}, "not 'at'.*points="),
    (T.random_flip(), {"image": IMAGE, "at": POINTS[0, :3], **RAGGED}, "not 'at'"),
    (ROTATE, {"image": IMAGE, "at": POINTS}, "not 'at'"),
    (T.compose(ROTATE, boxes="at"), {"image": IMAGE, "at": POINTS}, "T.warp"),
    (T.compose(T.random_flip(), boxes="at"), {"image": IMAGE, "at": POINTS}, "B, N, 2, 2"),
    (T.compose(T.random_flip(), points="at"), {"image": IMAGE, "at": POINTS[0]}, "'ptr'"),
]


@pytest.mark.parametrize(("step", "batch", "remedy"), MISTAKES)
def test_a_step_that_does_not_suit_the_batch_is_refused(step, batch, remedy):
    with pytest.raises(ValueError, match=remedy):
        step(batch, KEYS)


def test_a_compiled_step_refuses_in_the_same_words():
    step, batch, remedy = MISTAKES[3]
    with pytest.raises(ValueError, match=remedy):
        T.compile(step, backend="eager")(batch, KEYS)


def test_entries_stay_where_the_recipe_says_so():
    batch = {"image": IMAGE, "small": IMAGE[..., :3, :5], "features": IMAGE[:, 0, 0]}
    apart = T.compose(T.random_flip(-1, p=1), T.random_flip(-2, p=1, on="small"))
    assert torch.equal(apart(batch)["small"], batch["small"].flip(-2))
    assert T.random_flip(on="image")(batch)["small"] is batch["small"]
    assert T.invert(T.random_flip(p=1), images="image")(batch)["small"] is batch["small"]
    both = T.compile(T.random_flip(p=1, on=["a", "b"]), backend="eager")
    assert torch.equal(both({"a": BYTES, "b": BYTES})["b"], BYTES.flip(2, 3).float())


@pytest.mark.parametrize(
    "step",
    [
        T.random_flip(),
        T.random_affine(30),
        T.random_resized_crop(8, area=0.5, aspect=1),
        T.one_of(T.random_flip(p=1), T.random_transpose(p=1)),
        T.warp(lambda coords, keys: coords, lambda coords, keys: coords),
    ],
)
def test_the_inverse_of_a_random_step_asks_for_its_keys(step):
    back = T.invert(step, (8, 8))
    for each in (back, T.compile(back), T.repeat(back, 2)):
        with pytest.raises(TypeError, match="needs the keys"):
            each(IMAGE)


def test_the_inverse_of_fixed_geometry_needs_no_keys():
    noise = T.one_of(T.random_noise(), T.random_blur())
    back = T.invert(T.compose(noise, T.warp(swirl, unswirl, strength=1), T.random_flip(p=1)))
    assert torch.equal(back(IMAGE), back(IMAGE, KEYS))


def test_colours_are_not_clipped_after_standardize():
    clips = T.compose(
        T.standardize(), T.random_flip(), T.one_of(T.random_hsv(0.1), T.random_blur())
    )
    with pytest.raises(ValueError, match="colour step first"):
        clips(IMAGE)
    fair = T.compose(T.standardize(), T.normalize_range(-3, 3), T.random_hsv(0.1), T.standardize())
    assert fair(IMAGE).min() < -1


def test_a_mask_name_has_one_of_the_words():
    assert all(map(is_mask_name, ["mask", "Labels", "nuclei_seg2", "segmentation.cells"]))
    assert not any(map(is_mask_name, ["image", "unmasked", "segment_ids", "labelled"]))
