"""How steps combine, and what mistakes are told."""

import kornia
import numpy as np
import pytest
import torch
from scipy import stats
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
        (lambda: T.random_affine([10, 20, 30, 40]), "degrees"),
        (lambda: T.random_affine(shear=90), "shear"),
        (lambda: T.random_affine(spacing=(0, 1, 1)), "spacing"),
        (lambda: T.random_elastic(padding="wrap"), "padding"),
        (lambda: T.random_quarter_turn((1, 1)), "axes"),
        (lambda: T.zoom(0), "factor"),
        (lambda: T.pad(by=-1), "by"),
        (lambda: T.random_blur(-1), "sigma"),
        (lambda: T.random_low_resolution((0.5, 2)), "scale"),
        (lambda: T.random_channel_shift(0.5), "shift"),
        (lambda: T.random_cutout(8), "fraction"),
        (lambda: T.random_hsv(hue=20), "hue"),
        (lambda: T.random_stain_jitter(white=0), "white"),
        (lambda: T.project_z("median"), "mode"),
        (lambda: T.cast("bf16"), "dtype"),
        (lambda: T.one_of(T.standardize(), weights=[1, 2]), "weights"),
        (lambda: T.invert(T.center_crop(3)), "size="),
        (lambda: T.invert(T.random_weighted_crop(3, "w"), (9, 9)), "data"),
        (lambda: T.compose(T.invert(T.random_flip())), "keys"),
        (lambda: T.read_size(T.random_crop(3), (3, 3)), "center_crop"),
    ],
)
def test_wrong_options_raise_when_the_step_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


IMAGE = torch.zeros(2, 1, 8, 8)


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
        (T.random_affine([9, 9, 9]), IMAGE, "3 values"),
        (T.random_quarter_turn(), IMAGE[..., :7], "equally long"),
        (T.random_hsv(), IMAGE, "three channels"),
        (T.normalize([1, 2], 1), IMAGE, "not for 2"),
        (T.project_z(), IMAGE, "volume"),
        (T.dilate(), IMAGE, "masks="),
        (T.one_of(T.center_crop(4)), IMAGE, "only some samples"),
        (T.compose(T.apply(torch.Tensor.bool), p=0.5), IMAGE, "only some samples"),
        (T.invert(T.center_crop(4), (9, 9)), IMAGE, "size="),
        (
            T.compose(T.pad(by=1, mask_fill=-1), masks="m"),
            {"image": IMAGE, "m": IMAGE.byte()},
            "mask_fill=-1.*uint8",
        ),
        (T.compose(T.random_flip(), points="at"), {"image": IMAGE, "at": torch.ones(2, 3)}, "'at'"),
        (T.random_gain(), IMAGE.numpy(), "ndarray"),
    ],
)
def test_wrong_batches_raise_in_plain_words(step, batch, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        step(batch)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"phase": IMAGE}, KeyError, r"'image'.*\['phase'\]"),
        ({"image": IMAGE, "mask": IMAGE[:, 0]}, ValueError, "'mask'.*masks="),
        (IMAGE.numpy(), TypeError, "ndarray"),
    ],
)
def test_compiled_steps_raise_the_same_errors(batch, error, message, backend):
    with pytest.raises(error, match=message):
        T.compile(T.random_flip(), backend=backend)(batch)


def test_wrong_keys_are_refused():
    with pytest.raises(ValueError, match="one key for each sample"):
        T.random_gain()(IMAGE, KEYS)
    with pytest.raises(TypeError, match="int64"):
        T.random_gain()(IMAGE, 7)


def test_one_of_gives_each_sample_one_step_by_weight():
    image, keys = torch.ones(3000, 1, 1, 1), gl.random.keys(3000, 0)
    step = T.one_of(
        T.random_gain(2),
        T.random_gain(3),
        T.apply(torch.neg),
        T.random_gain(7),
        weights=[1, 2, 1, 0],
        p=0.8,
    )
    values, counts = step(image, keys).unique(return_counts=True)
    assert values.tolist() == [-1, 1, 2, 3]
    assert stats.chisquare(counts, [600, 600, 600, 1200]).pvalue > 0.001


def test_a_group_is_applied_whole_or_not_at_all():
    image, keys = torch.ones(2000, 1, 1, 1), gl.random.keys(2000, 0)
    inner = T.compose(T.random_gain(3), T.random_gain(5), p=0.5)
    values, counts = T.compose(T.random_gain(2), inner, p=0.4)(image, keys).unique(
        return_counts=True
    )
    assert values.tolist() == [1, 2, 30]
    assert stats.chisquare(counts, [1200, 400, 400]).pvalue > 0.001


def test_views_are_independent_and_each_keeps_its_mask():
    image = make_batch(size=40)["image"]
    augment = T.compose(T.random_flip(), T.random_crop((6, 6)))
    step = T.compose(T.views(anchor=augment, positive=augment), masks="mask")
    batch, keys = {"image": image, "mask": image.long(), "index": 7}, gl.random.keys(40, 0)
    result = step(batch, keys)
    assert list(result) == [
        "index",
        "anchor_image",
        "anchor_mask",
        "positive_image",
        "positive_mask",
    ]
    assert all(
        torch.equal(result[f"{v}_image"], result[f"{v}_mask"].float())
        for v in ("anchor", "positive")
    )
    assert (result["anchor_image"] != result["positive_image"]).flatten(1).any(1).all()
    assert "0.views/positive/1.random_crop/start_x" in T.drawn(step, batch, keys)


def test_a_final_cast():
    result = T.compose(T.random_gain(2), T.cast(torch.bfloat16, channels_last=True))(
        make_batch()["image"]
    )
    assert result.is_contiguous(memory_format=torch.channels_last_3d)
    assert_close(result, (make_batch()["image"] * 2).bfloat16())


def test_a_kornia_function_runs_on_each_slice():
    image = make_batch()["image"]
    assert_close(
        T.apply(kornia.filters.sobel, per_slice=True)(image)[:, :, 3],
        kornia.filters.sobel(image[:, :, 3]),
    )


def test_draws_are_uniform_and_unrelated_between_steps_channels_samples_and_epochs():
    step = T.compose(
        T.random_gain((0, 1), per_channel=True),
        T.random_gain((0, 1)),
        T.compose(T.random_affine((0, 1), translate=(0, 1))),
    )
    rows = []
    for seed in (0, 1):
        loader = gl.Loader(
            torch.ones(5000, 2, 1, 1),
            5000,
            lambda b, keys: T.drawn(step, b, keys),
            seed=seed,
            device="cpu",
        )
        for _ in range(2):
            found = [
                v.view(5000, -1).T
                for name, v in next(iter(loader)).items()
                if "applied" not in name
            ]
            rows += [*torch.cat(found)]
    assert len(rows) == 24
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-4
    rows += [row.roll(1) for row in rows[:6]]
    assert np.abs(np.corrcoef(rows) - np.eye(30)).max() < 4.5 / 5000**0.5
