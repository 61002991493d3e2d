"""Filters, noise, colour, stored statistics and masks, against SciPy, scikit-image and kornia."""

import kornia
import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage, stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import each_image, make_batch

KEYS = gl.random.keys(4, 0)
IMAGE = make_batch()["image"]


def drawn(step, batch=IMAGE, keys=KEYS):
    return {name.split("/")[1]: value for name, value in T.drawn(step, batch, keys).items()}


def test_statistics_shared_by_the_channels():
    values = IMAGE.flatten(1).double()
    low, high = np.percentile(values, [2, 98], axis=1)[..., None]
    result = T.percentile_normalize(2, 98, per_channel=False)(IMAGE).flatten(1)
    np.testing.assert_allclose(result, (values.numpy() - low) / (high - low), atol=1e-6)
    np.testing.assert_allclose(
        T.standardize(per_channel=False)(IMAGE).flatten(1), stats.zscore(values, 1), atol=1e-5
    )


def test_fixed_and_stored_statistics():
    median, iqr = torch.arange(12.0).view(4, 3), torch.tensor([1.0, 2, 0, 4])
    batch = {"image": IMAGE, "median": median, "iqr": iqr}
    expected = (IMAGE - median.view(4, 3, 1, 1, 1)) / torch.tensor([1.0, 2, 1, 4]).view(
        4, 1, 1, 1, 1
    )
    assert_close(T.normalize("median", "iqr")(batch)["image"], expected)
    assert_close(
        T.normalize("median", "iqr", channels=[2, 1])(batch)["image"][:, 1:], expected[:, 1:]
    )
    assert_close(T.normalize([1, 2, 3], 2)(IMAGE)[:, 2], (IMAGE[:, 2] - 3) / 2)
    assert_close(T.normalize([5, 6], 1, channels=[2, 0])(IMAGE)[:, 0], IMAGE[:, 0] - 6)
    assert_close(T.normalize([5, 6, 7], 1, channels=[2, 1, 0])(IMAGE)[:, 0], IMAGE[:, 0] - 7)
    assert_close(T.normalize_range(10, 110, clip=True)(IMAGE), ((IMAGE - 10) / 100).clamp(0, 1))


def test_a_nan_statistic_shows_in_its_own_sample_alone():
    mean, std = torch.tensor([1.0, torch.nan, 1, 1]), torch.tensor([2.0, 2, torch.nan, 2])
    image = T.normalize("mean", "std")({"image": IMAGE, "mean": mean, "std": std})["image"]
    assert image[1:3].isnan().all()
    assert_close(image[[0, 3]], (IMAGE[[0, 3]] - 1) / 2)


def test_offset_contrast_and_invert():
    centre = IMAGE.mean((2, 3, 4), keepdim=True)
    assert_close(T.random_contrast(1.5)(IMAGE), centre + 1.5 * (IMAGE - centre), atol=1e-4, rtol=0)
    assert_close(T.random_invert(255)(IMAGE), 255 - IMAGE)
    step = T.random_offset((-5, 5), per_channel=True)
    assert_close(step(IMAGE, KEYS), IMAGE + drawn(step)["offset"].view(4, 3, 1, 1, 1))
    assert len(drawn(step)["offset"].unique()) == 12


@pytest.mark.parametrize(
    ("sigma", "names"), [((0.1, 3.0), [None] * 3), ([0, (0.3, 1), (2, 4)], "zyx")]
)
def test_blur_and_sharpen_match_scipy(sigma, names):
    for step, amount in ((T.random_blur(sigma), -1), (T.random_sharpen(1.5, sigma), 1.5)):
        sigmas = torch.stack([drawn(step)[f"sigma_{n}" if n else "sigma"] for n in names], 1)
        for image, result, each in zip(IMAGE, step(IMAGE, KEYS), sigmas.tolist(), strict=True):
            smooth = ndimage.gaussian_filter(image, [0, *each])
            np.testing.assert_allclose(
                result, image.numpy() + amount * (image.numpy() - smooth), atol=1e-3
            )


def test_blur_spreads_a_nan_only_as_far_as_its_kernel():
    image = torch.ones(1, 1, 21, 21)
    image[..., 10, 10] = torch.nan
    assert T.random_blur(0.25)(image).isnan().sum() == 9


def test_low_resolution_matches_torch():
    resize = torch.nn.functional.interpolate
    small = resize(IMAGE, (5, 5, 9), mode="nearest-exact")
    expected = resize(small, IMAGE.shape[2:], mode="trilinear")
    assert_close(T.random_low_resolution([(0.4, 0.4), 0.6])(IMAGE), expected, atol=1e-3, rtol=0)


def test_histogram_shift_is_a_rising_curve_over_the_range():
    step = T.random_histogram_shift(points=5)
    levels = drawn(step)["levels"]
    assert (levels.diff() > 0).all()
    for image, result, curve in zip(IMAGE[:, 0], step(IMAGE, KEYS)[:, 0], levels, strict=True):
        low, high = image.min(), image.max()
        np.testing.assert_allclose(
            result,
            np.interp(image, np.linspace(float(low), float(high), 5), low + curve * (high - low)),
            atol=1e-3,
        )
        assert_close((result.min(), result.max()), (low, high))


def test_cutout_sets_the_drawn_boxes():
    step, expected = T.random_cutout([(0.2, 0.5), (0.4, 0.4)], count=2, fill=-1), IMAGE.clone()
    boxes = drawn(step)
    assert (boxes["size"][..., 1] == 6).all()
    assert (boxes["start"] + boxes["size"] <= torch.tensor([12, 15])).all()
    for sample, box in np.ndindex(4, 2):
        (y, x), (height, width) = boxes["start"][sample, box], boxes["size"][sample, box]
        expected[sample, :, :, y : y + height, x : x + width] = -1
    assert_close(step(IMAGE, KEYS), expected)


def test_channel_dropout_keeps_one_of_the_images_channels():
    image, keys = torch.ones(900, 3, 1, 1), gl.random.keys(900, 0)
    assert T.random_channel_dropout(0.3, keep_one=False)(image, keys).mean() == pytest.approx(
        0.7, abs=0.03
    )
    kept = T.random_channel_dropout(1)(image, keys).view(900, 3)
    assert (kept.sum(1) == 1).all()
    assert stats.chisquare(kept.sum(0)).pvalue > 0.001
    assert T.random_channel_dropout(1, channels=0)(image, keys).mean((0, 2, 3)).tolist() == [
        0,
        1,
        1,
    ]


def test_channel_shift_matches_scipy():
    step = T.random_channel_shift([0, 2, (1, 3)])
    shifts, result = drawn(step)["shift"], step(IMAGE, KEYS)
    assert [set(shifts[..., axis].flatten().tolist()) for axis in (0, 2)] == [{0}, {1, 2, 3}]
    for at in np.ndindex(4, 3):
        assert np.array_equal(
            result[at], ndimage.shift(IMAGE[at], shifts[at], order=0, mode="nearest")
        )


@pytest.mark.parametrize("rate", [0.01, 0.7, 5.9, 6.0, 9.5, 40, 30_000])
def test_poisson_quantiles_match_scipy(rate):
    quantiles = (np.arange(200_000) + 0.5) / 200_000
    counts = T.functional.poisson(
        torch.tensor(float(rate)).expand(200_000), torch.tensor(stats.norm.ppf(quantiles)).float()
    ).numpy()
    edges = np.unique(counts)
    assert (
        np.abs(
            np.searchsorted(counts, edges, "right") / 200_000 - stats.poisson.cdf(edges, rate)
        ).max()
        < 0.001
    )


def test_poisson_has_no_outliers_at_the_extremes():
    rates = torch.linspace(0, 8, 5000)
    assert (
        T.functional.poisson(rates, torch.tensor(6.6).expand(5000)).numpy()
        <= stats.poisson.isf(1e-12, rates + 1e-9) + 2
    ).all()
    assert (T.functional.poisson(rates, torch.tensor(-6.6).expand(5000)) == 0).all()


def test_poisson_and_multiplicative_noise_have_their_moments():
    image = torch.tensor([0.5, 3, -2]).view(1, 3, 1, 1).expand(4, 3, 100, 100)
    for step, variance in [
        (T.random_poisson_noise(4), [0.125, 0.75, 0]),
        (T.random_multiplicative_noise(0.1), [0.0025, 0.09, 0.04]),
    ]:
        noisy = step(image, KEYS)
        assert_close(noisy.mean((0, 2, 3)), image.mean((0, 2, 3)), rtol=0.015, atol=0)
        assert_close(noisy.var((0, 2, 3)), torch.tensor(variance), rtol=0.04, atol=1e-9)


def test_color_jitter_matches_kornias_adjustments():
    image, adjust = make_batch(2)["image"], kornia.enhance
    expected = adjust.adjust_brightness_accumulative(image / 255, 1.2)
    expected = adjust.adjust_contrast_with_mean_subtraction(expected[:1], 0.7)
    expected = adjust.adjust_hue(
        adjust.adjust_saturation_with_gray_subtraction(expected, 1.4), -0.6 * np.pi
    )
    step = T.random_color_jitter((1.2, 1.2), (0.7, 0.7), (1.4, 1.4), (-0.3, -0.3), white=255)
    assert_close(step(image)[:1], expected * 255, atol=0.01, rtol=0)


def test_hsv_matches_scikit_image_in_a_volume():
    hsv = skimage.color.rgb2hsv(IMAGE.movedim(1, -1).double().numpy() / 255)
    hsv = np.stack([(hsv[..., 0] + 0.2) % 1, (hsv[..., 1] * 1.3).clip(0, 1), hsv[..., 2] * 0.8], -1)
    result = T.random_hsv((0.2, 0.2), (1.3, 1.3), (0.8, 0.8))(IMAGE)
    np.testing.assert_allclose(result.movedim(1, -1), skimage.color.hsv2rgb(hsv) * 255, atol=0.01)


def test_stain_jitter_matches_scikit_image():
    stains = np.random.default_rng(0).uniform(0.01, 0.06, (4, 9, 9, 3))
    image = torch.tensor(skimage.color.hed2rgb(stains) * 255).movedim(-1, 1)
    step = T.random_stain_jitter(0.3, 0.05, white=255)
    scale, shift = (drawn(step, image)[name].numpy()[:, None, None] for name in ("scale", "shift"))
    expected = skimage.color.hed2rgb(stains * scale + shift / -np.log(1e-6)) * 255
    np.testing.assert_allclose(step(image, KEYS).movedim(1, -1), expected, atol=0.01)


def test_projection():
    batch = make_batch() | {"points": torch.ones(4, 3), "flat": torch.tensor([0, 0, 0, 1])}
    step = T.compose(
        T.project_z(["max", "center", "mean"], center_where="flat"), masks="mask", points="points"
    )
    result = step(batch)
    expected = torch.stack([IMAGE[:, 0].amax(1), IMAGE[:, 1, 2], IMAGE[:, 2].mean(1)], 1)
    assert_close(result["image"], torch.cat([expected[:3], IMAGE[3:, :, 2]]))
    assert_close(
        result["mask"].int(),
        torch.cat([batch["mask"][:3].int().amax(1), batch["mask"][3:, 2].int()]),
    )
    assert result["points"].shape == (4, 2)
    assert_close(T.project_z("min", keepdim=True)(IMAGE), IMAGE.amin(2, keepdim=True))


def test_one_hot_dilation_and_pyramid():
    labels = torch.randint(
        -20, 3, (4, 5, 12, 15), generator=torch.Generator().manual_seed(0)
    ).clamp(min=-1)

    def run(step):
        return T.compose(step, masks="mask")({"image": IMAGE, "mask": labels})

    assert_close(
        run(T.one_hot(3, torch.int64))["mask"],
        torch.nn.functional.one_hot(labels + 1)[..., 1:].movedim(-1, 1),
    )
    assert_close(
        run(T.dilate((1, 2)))["mask"],
        each_image(lambda x: ndimage.grey_dilation(x, (1, 3, 5)), labels[:, None])[:, 0],
    )
    pyramid = run(T.mask_pyramid([2, (1, 4, 4)]))
    for name, size in (("mask_1", (3, 6, 8)), ("mask_2", (5, 3, 4))):
        expected = torch.nn.functional.interpolate(
            labels[:, None].float(), size, mode="nearest-exact"
        )
        assert_close(pyramid[name], expected[:, 0].long())


def test_a_float_target_moves_with_the_image_and_is_spared_its_noise():
    steps = T.random_affine(90), T.random_noise(1, on="source")
    result = T.compose(*steps, images=["source", "target"])(
        {"source": IMAGE, "target": IMAGE}, KEYS
    )
    assert_close(result["target"], T.compose(steps[0])(IMAGE, KEYS))
    assert (result["source"] - result["target"]).std() == pytest.approx(1, abs=0.05)
