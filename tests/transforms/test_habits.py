"""Calls that are almost surely habits from another library run as written, and warn once."""

import math
import pickle

import pytest
import torch

import gpuload as gl
from gpuload import transforms as T

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEYS = gl.random.keys(4, 0)
IMAGE = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
BYTES, MASK = (IMAGE * 255).byte(), (IMAGE[:, :1] > 0.5).byte()
POINTS = IMAGE[:, 0, :, :2] * 7


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: T.random_gain(0.2), r"\(0.8, 1.2\)"),
        (lambda: T.random_gain((-0.1, 0.3)), r"\(0.9, 1.3\)"),
        (lambda: T.random_contrast(0.4), r"\(0.6, 1.4\)"),
        (lambda: T.random_offset(10), r"\(-10, 10\)"),
        (lambda: T.random_gamma(4.5), r"\(0.5, 4.5\)"),
        (lambda: T.random_zoom(0.1), r"\(0.9, 1.1\)"),
        (lambda: T.random_affine(scale=(0.1, 0.1, 0.1)), r"\(0.9, 1.1\)"),
        (lambda: T.random_affine(0.26), "write 15"),
        (lambda: T.random_affine((-math.pi, math.pi)), "write 180"),
        (lambda: T.random_affine(shear=0.1), "write 6"),
        (lambda: T.random_affine(translate=(0.1, 0.1)), "in voxels"),
        (lambda: T.percentile_normalize(0.01, 0.99), "upper=99"),
    ],
)
def test_an_option_from_another_library_warns_at_the_callers_line(make, advice):
    with pytest.warns(UserWarning, match=advice) as caught:
        make()
    assert [each.filename for each in caught] == [__file__]


def test_the_right_spellings_are_silent():
    pipeline = T.compose(
        T.random_affine(3, (0.8, 1.2), translate=(-0.3, 0.3), on=["image", "mask"]),
        T.random_hsv(0.1, white=255),
        T.normalize_range(0, 255),
        T.random_hsv(0.1, white=1),
        T.random_noise(),
        T.random_gain((0.2, 0.2)),
        masks="mask",
    )
    assert pipeline({"image": BYTES, "mask": MASK})["mask"].dtype == torch.uint8
    always = T.compose(T.random_flip(p=1), T.pad(10))
    assert torch.equal(T.invert(always, (8, 8))(always(IMAGE)), IMAGE)


def test_an_inverse_moves_the_pipelines_entries_that_the_batch_has():
    steps = T.random_flip(), T.random_quarter_turn()
    forward = T.compose(*steps, images=["a", "b"], masks="mask", points="at", valid="seen")
    batch = {"a": IMAGE, "b": 1 - IMAGE, "mask": MASK, "at": POINTS}
    moved = forward(batch, KEYS)
    back = pickle.loads(pickle.dumps(T.invert(forward)))
    assert back(moved, KEYS)["seen"].all()
    for names in (batch, ["b", "at"], ["mask"]):
        result = back({name: moved[name] for name in names}, KEYS)
        torch.testing.assert_close(result, {name: batch[name] for name in names})
    assert torch.equal(back(moved["a"], KEYS), IMAGE)
    assert torch.equal(back({"image": moved["a"], "n": KEYS}, KEYS)["image"], IMAGE)


def test_an_inverse_leaves_what_the_pipeline_left():
    forward = T.compose(T.random_flip(on="image"), points="at")
    batch = {"image": IMAGE, "at": POINTS}
    torch.testing.assert_close(T.invert(forward)(forward(batch, KEYS), KEYS), batch)
