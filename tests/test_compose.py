"""How steps combine, and what mistakes are told."""

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import make_batch

KEYS = gl.random.keys(4, 0)


def test_each_step_gets_the_keys_folded_with_its_position():
    image, fold = make_batch()["image"], gl.random.fold
    noise, gain, flip = T.random_noise(1), T.random_gain(), T.random_flip()
    by_hand = gain(noise(image, fold(KEYS, 0)), fold(fold(KEYS, 1), 0))
    by_hand = flip(by_hand, fold(fold(KEYS, 1), 1))
    assert_close(T.compose(noise, T.compose(gain, flip))(image, KEYS), by_hand)


def test_user_functions_are_steps():
    def shift(batch, keys):
        assert batch["image"].dtype == torch.float32
        batch["image"] = batch["image"] + gl.random.uniform(keys, (1, 1, 1, 1))
        return batch

    batch = make_batch(dtype=torch.uint8)
    result = T.compose(T.apply(torch.sqrt), shift, T.apply(torch.Tensor.bool, on="mask"))(
        batch, KEYS
    )
    drawn = gl.random.uniform(gl.random.fold(KEYS, 1), (1, 1, 1, 1))
    assert_close(result["image"], batch["image"].float().sqrt() + drawn)
    assert_close(result["mask"], batch["mask"].bool())
    assert_close(batch, make_batch(dtype=torch.uint8))


def test_without_keys_torchs_seed_governs():
    image, step = make_batch()["image"], T.random_noise(1)
    results = []
    for run in (step, T.compile(step, backend="eager"), T.compile(step, backend="eager")):
        torch.manual_seed(3)
        results.append((run(image), run(image)))
    assert_close(results[1:], [results[0]] * 2)
    assert not torch.equal(*results[0])


def test_images_that_no_step_touches_still_come_out_float32():
    batch = {"source": torch.ones(2, 1, 4, 4, dtype=torch.uint8), "name": ["a", "b"]}
    batch["target"] = batch["source"]
    result = T.compose(T.random_gain(2, on="source"), images=["source", "target"])(batch)
    assert_close(
        [result["source"], result["target"]], [torch.full((2, 1, 4, 4), v) for v in (2.0, 1.0)]
    )
    assert result["name"] == ["a", "b"]


def test_prints_as_it_was_written():
    step = T.compose(T.random_affine(degrees=30, p=0.5), T.compose(T.apply(torch.sqrt)), masks="m")
    assert "".join(repr(step).split()) == (
        "compose(random_affine(degrees=30,p=0.5),compose(apply(fn=sqrt),),masks=['m'],)"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.percentile_normalize(99, 1), "lower=99"),
        (lambda: T.percentile_normalize(1, 101), "upper=101"),
        (lambda: T.standardize(where=torch.ones(2)), "where"),
        (lambda: T.random_affine(scale=(0, 1)), "scale"),
        (lambda: T.random_affine(degrees=(30, -30)), "degrees"),
        (lambda: T.random_affine(degrees=float("nan")), "degrees"),
        (lambda: T.random_gamma(-1), "gamma"),
        (lambda: T.random_noise((-1, 1)), "std"),
        (lambda: T.random_gain(p=50), "p=50"),
        (lambda: T.random_gain(channels=["GFP"]), "channels"),
        (lambda: T.random_flip(axes="x"), "axes"),
        (lambda: T.center_crop((0, 4)), "size"),
        (lambda: T.compose([T.standardize()]), r"\*steps"),
        (lambda: T.compose(T.standardize), r"standardize\(\.\.\.\)"),
        (lambda: T.compose(torch.sqrt), "T.apply"),
        (lambda: T.compose(lambda x: x), "T.apply"),
        (lambda: T.compose(images="a", masks="a"), "both"),
    ],
)
def test_wrong_options_raise_when_the_step_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


IMAGE = torch.zeros(2, 1, 8, 8)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("step", "batch", "message"),
    [
        (
            T.compose(T.random_flip(), masks="mask"),
            {"image": IMAGE, "mask": torch.zeros(2, 8, 9)},
            r"'mask'.*\(2, 8, 9\).*\(2, 1, 8, 8\)",
        ),
        (T.random_flip(), {"image": IMAGE, "mask": IMAGE[:, 0]}, "'mask'.*masks="),
        (T.random_gain(), {"phase": IMAGE}, r"'image'.*\['phase'\]"),
        (T.standardize(where="mask"), IMAGE, "'mask'"),
        (T.compose(T.random_gain(on="m"), masks="m"), {"image": IMAGE, "m": IMAGE}, "masks="),
        (T.random_gain(), IMAGE[0], r"\(B, C, Y, X\)"),
        (T.random_gain(channels=3), IMAGE, "has 1"),
        (T.center_crop((9, 8)), IMAGE, r"\(9, 8\).*larger"),
        (T.center_crop((2, 2, 2)), IMAGE, "3 values"),
        (T.random_flip(axes=(2, 3)), IMAGE, "spatial axes"),
        (T.random_gain(), IMAGE.numpy(), "ndarray"),
    ],
)
def test_wrong_batches_raise_in_plain_words(step, batch, message, compiled):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        (T.compile(step, backend="eager") if compiled else step)(batch)


def test_wrong_keys_are_refused():
    with pytest.raises(ValueError, match="one key for each sample"):
        T.random_gain()(IMAGE, KEYS)
    with pytest.raises(TypeError, match="int64"):
        T.random_gain()(IMAGE, 7)
