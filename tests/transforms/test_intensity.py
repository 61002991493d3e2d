"""Statistics and pointwise steps against NumPy."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.functional import selection
from tests.steps import make_batch

Q = [0, 1, 33.3, 33.4, 50, 99.9, 100]


@pytest.fixture(params=["by_partition", "by_histogram"])
def method(request, monkeypatch):
    """The CPU's method, and the one for any device."""
    monkeypatch.setattr(selection, "by_partition", getattr(selection, request.param))


def awkward(dtype, length):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        data = rng.integers(
            np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 3, 1, length), dtype, True
        )
    else:
        data = (rng.normal(size=(2, 3, 1, length)) * 10.0 ** rng.integers(-4, 4, length)).astype(
            dtype
        )
        data[1, 0, 0, 1::3] = np.nan
        data[1, 1] = 1 + np.abs(data[1, 1]).clip(0, 1) * 1e-5  # they differ only in their last bits
    data[0, 1], data[0, 2] = 7, rng.integers(3, size=length)
    return data


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        *itertools.product(["u1", "i1", "u2", "i2", "i4", "f2", "f4", "f8"], [1, 2, 1000]),
        *itertools.product(["u1", "i2", "f4"], [2**19 + 3]),  # long rows, with codes of each width
    ],
)
def test_percentiles_match_numpy(method, dtype, length, real_device):
    data = awkward(dtype, length)
    expected = np.nanpercentile(data.astype("f4").astype("f8"), Q, axis=(2, 3)).transpose(1, 2, 0)
    q = torch.tensor(Q, dtype=torch.float64, device=real_device)
    actual = T.functional.percentiles(torch.from_numpy(data).to(real_device), q)
    np.testing.assert_array_max_ulp(actual.cpu().numpy(), expected.astype("f4"), 1)


def test_median_of_more_values_than_float32_can_count(method):
    values = torch.randperm(2**24 + 1).float().view(1, 1, 1, -1)
    assert T.functional.percentiles(values, torch.tensor([50.0])).item() == 2**23


def test_percentile_normalize_under_a_mask(method):
    batch = make_batch()
    batch["mask"][1] = 0
    batch["image"][2, 0], batch["image"][3, 1, 0], batch["image"][3, 2] = 5, torch.nan, torch.nan
    result = T.percentile_normalize(5, 90, where="mask")(batch)["image"]
    for sample, channel in np.ndindex(4, 3):
        image, mask = batch["image"][sample, channel].numpy(), batch["mask"][sample].numpy() > 0
        counted = image[mask] if mask.any() else image
        low, high = (0, 0) if np.isnan(image).all() else np.nanpercentile(counted, [5, 90])
        np.testing.assert_allclose(
            result[sample, channel], (image - low) / (high - low or 1), atol=1e-6
        )
    assert (result[2, 0] == 0).all()


def test_clip_and_channels():
    image = make_batch()["image"]
    result = T.percentile_normalize(10, 90, True, channels=[0, -1])(image)
    assert_close(result[:, [0, 2]], T.percentile_normalize(10, 90)(image)[:, [0, 2]].clamp(0, 1))
    assert_close(result[:, 1], image[:, 1])


@pytest.mark.parametrize("where", [None, "mask"])
def test_standardize_matches_numpy(where):
    batch = make_batch()
    batch["image"][0] += 60_000
    batch["image"][1, 0], batch["image"][2, 1, 0], batch["mask"][3] = 0.1, torch.nan, 0
    result = T.standardize(where=where)(batch)["image"]
    for sample, channel in np.ndindex(4, 3):
        image, mask = (
            batch["image"][sample, channel].double().numpy(),
            batch["mask"][sample].numpy() > 0,
        )
        counted = image[mask] if where and mask.any() else image
        expected = (image - np.nanmean(counted)) / (np.nanstd(counted) or 1)
        np.testing.assert_allclose(result[sample, channel], expected, atol=5e-5)
    assert (result[1, 0] == 0).all()


def test_one_number_is_the_exact_gamma_or_gain():
    image = torch.linspace(-2, 2, 45).view(1, 1, 5, 9)
    assert_close(T.random_gamma(0.6)(image), image.sign() * image.abs() ** 0.6)
    assert_close(T.random_gain(2.5)(image), image * 2.5)


def test_images_share_a_gain_but_not_their_noise():
    batch = {"a": torch.ones(50, 2, 8, 8), "b": torch.ones(50, 2, 8, 8)}
    gained = T.compose(T.random_gain((1, 3)), images=["a", "b"])(batch)
    assert_close(gained["a"], gained["b"])
    assert len(gained["a"].unique()) == 50
    noisy = T.compose(T.random_noise(1), images=["a", "b"])(batch)
    assert abs(np.corrcoef(noisy["a"].flatten(), noisy["b"].flatten())[0, 1]) < 0.06


def test_noise_is_gaussian_and_independent_across_samples_and_channels():
    noise = T.random_noise(0.5)(torch.zeros(6, 2, 100, 100), gl.random.keys(6, 0)).view(12, -1)
    assert stats.kstest(noise.flatten(), stats.norm(0, 0.5).cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(noise) - np.eye(12)).max() < 0.045


@pytest.mark.parametrize("kind", ["noise", "ties", "ramp", "misleading"])
def test_percentiles_near_the_ends_of_long_rows_are_exact(kind):
    rng, length = np.random.default_rng(0), 200_003
    rows = {
        "noise": rng.normal(size=length),
        "ties": rng.poisson(1, length),
        "ramp": np.arange(length),
    }
    values = rows.get(kind, rows["noise"]).astype("f4")
    if kind == "misleading":  # all that the sample sees is extreme
        values[::97] *= 1000
    for q in ([0, 100], [0.1, 1, 99.5], [5, 50]):
        found = T.functional.percentiles(
            torch.from_numpy(values)[None, None], torch.tensor(q, dtype=torch.float64)
        )
        np.testing.assert_allclose(found[0, 0], np.percentile(values.astype("f8"), q), rtol=1e-6)
