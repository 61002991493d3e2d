"""A step whose numbers cannot suit the image's scale is refused. Fair uses are not."""

import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from tests.steps import make_batch

KEYS = gl.random.keys(4, 0)
BYTES = make_batch(2, dtype=torch.uint8)["image"]
FOR_UNIT_RANGE = {
    "white": T.random_hsv(0.1, white=1),
    "maximum": T.random_invert(1),
    "width": T.normalize([0.48, 0.45, 0.4], [0.23, 0.22, 0.22]),
    "std": T.random_noise(),
    "offset": T.random_offset(),
}


def rescale(batch, keys):
    return batch | {"image": batch["image"] / 255}


@pytest.mark.parametrize("option", FOR_UNIT_RANGE)
def test_numbers_for_0_to_1_are_refused_on_stored_integers(option):
    step = FOR_UNIT_RANGE[option]
    after_others = T.compose(T.random_flip(), T.random_blur(), step)
    in_a_view = T.compose(T.center_crop(8), T.views(a=T.standardize(), b=step))
    for pipeline in (step, after_others, in_a_view):
        with pytest.raises(ValueError, match=rf"{option}= suits .* 'image' is torch.uint8"):
            pipeline(BYTES, KEYS)


@pytest.mark.parametrize("option", FOR_UNIT_RANGE)
@pytest.mark.parametrize("first", [T.normalize(0, 255), T.random_gain(1 / 255), rescale, T.cast()])
def test_they_are_taken_once_the_scale_may_have_changed(first, option):
    step, exact = FOR_UNIT_RANGE[option], T.compose(first)(BYTES, KEYS)
    expected = T.compose(T.cast(), step)(exact, KEYS)
    assert torch.equal(T.compose(first, step)(BYTES, KEYS), expected)


def test_each_image_has_its_own_scale():
    batch = {"a": BYTES, "b": BYTES}
    first = T.percentile_normalize(on="a")
    assert T.compose(first, T.random_noise(on="a"))(batch, KEYS)["a"].max() < 2
    with pytest.raises(ValueError, match="'b' is torch"):
        T.compose(first, T.random_noise(on="b"))(batch, KEYS)


def test_a_graph_for_stored_units_does_not_let_small_numbers_through():
    noisy = T.compile(T.random_noise(5), backend="eager")(BYTES, KEYS)
    assert (noisy - BYTES).std() == pytest.approx(5, rel=0.1)
    with pytest.raises(ValueError, match="std="):
        T.compile(T.random_noise(0.1), backend="eager")(BYTES, KEYS)


def test_a_colour_step_is_refused_after_standardize():
    jitter = T.random_color_jitter(0.1)
    with pytest.raises(ValueError, match="after standardize"):
        T.compose(T.standardize(), T.random_flip(), jitter)(BYTES, KEYS)
    assert T.compose(jitter, T.standardize())(BYTES, KEYS).min() < 0
