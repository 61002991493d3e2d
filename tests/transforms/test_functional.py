"""The plain functions: tensors and numbers in, the results of NumPy and SciPy out."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms import functional as F
from tests.steps import CountingBackend, each_image, make_batch

KEYS = gl.random.keys(2, 0)
PLANES, VOLUMES = (make_batch(ndim, size=2)["image"] for ndim in (2, 3))
MASK = make_batch(2, size=2)["mask"]

# name: (a call with one parameter, two values for it)
CALLS = {
    "affine degrees": (lambda x, v: F.affine(x, degrees=v), (20, -70)),
    "affine scale": (lambda x, v: F.affine(x, scale=(v, 0.9), padding="border"), (0.7, 1.2)),
    "affine shear": (lambda x, v: F.affine(x, shear=v, interpolation="nearest"), (10, -21)),
    "affine translate": (lambda x, v: F.affine(x, translate=v, fill=9), (1.5, -2)),
    "percentile_normalize": (lambda x, v: F.percentile_normalize(x, v, 90), (5, 30)),
    "percentiles": (lambda x, v: F.percentiles(x, v[:, None] if _is_tensor(v) else [v]), (5, 30)),
    "standardize": (lambda x, v: F.standardize(F.gamma(x, v), where=x > 99), (0.5, 2)),
    "noise": (lambda x, v: F.noise(x, v, KEYS), (1, 5)),
    "gain": (F.gain, (1.2, -3)),
    "offset": (F.offset, (1.2, -3)),
    "gamma": (lambda x, v: F.gamma(x, v, keep_range=True), (0.5, 2)),
    "contrast": (F.contrast, (0.5, 2)),
    "rescale": (lambda x, v: F.rescale(x, 3, v), (0, 2)),
    "remap": (lambda x, v: F.remap(x, [0, v, 1]), (0.25, 0.75)),
    "cutout": (lambda x, v: F.cutout(x, (v, 2), (3, 4), 7), (1, 5)),
    "blur": (lambda x, v: F.blur(x, (v, 0.5), 4), (0.5, 1)),
    "sharpen": (F.sharpen, (0.5, 2)),
    "lower_resolution": (F.lower_resolution, (4, 7)),
    "shift_channels": (F.shift_channels, (1, -2)),
    "adjust_color": (lambda x, v: F.adjust_color(x, v, v, v, 0.1, 255), (0.8, 1.2)),
    "adjust_hsv": (lambda x, v: F.adjust_hsv(x, v, value=0.5), (0.1, -0.2)),
    "adjust_stains": (lambda x, v: F.adjust_stains(x, v, 0.01, 255), (0.9, 1.1)),
}


def _is_tensor(value):
    return isinstance(value, torch.Tensor)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", CALLS)
def test_a_number_serves_all_samples_and_a_tensor_each(name):
    call, values = CALLS[name]
    image = PLANES.clone()
    together = call(image, torch.tensor(values, dtype=torch.float64))
    for sample, value in enumerate(values):
        assert_close(together[sample], call(image, value)[sample])
    assert together.dtype == torch.float32
    assert not torch.equal(together, call(image, values[0]))
    assert torch.equal(image, PLANES)


def assert_is_one_graph(function):
    inputs = PLANES, MASK[:, None]
    assert_close(
        torch.compile(function, fullgraph=True, backend="eager")(*inputs), function(*inputs)
    )


def test_functions_join_a_users_graph():
    def augment(image, mask):
        image = F.standardize(F.percentile_normalize(image, 1, 99, where=mask))
        image = F.noise(F.blur(image, (0.3,)), 0.1, KEYS)
        return F.affine(image, degrees=gl.random.uniform(KEYS), scale=1.1, padding="edge")

    assert_is_one_graph(augment)


@pytest.mark.exhaustive
def test_every_function_joins_a_users_graph():
    def everything(image, mask):
        labels = [F.dilate(mask, 1), F.downsample(mask, 2), F.one_hot(mask, 3)]
        plain = [call(image, values[0]) for call, values in CALLS.values()]
        given = [call(image, torch.tensor(values)) for call, values in CALLS.values()]
        return labels, plain, given, F.project(image[:, None]), F.noise(image, 0.0)

    assert_is_one_graph(everything)


def test_a_schedule_of_numbers_does_not_compile_for_each():
    def augment(image, amount):
        return F.noise(F.gamma(image, amount), amount, KEYS)

    backend = CountingBackend()
    compiled = torch.compile(augment, fullgraph=True, backend=backend)
    for amount in (0.1, 0.2, 0.3, 0.4):
        assert_close(compiled(PLANES, amount), augment(PLANES, amount))
    assert len(backend.graphs) <= 2  # torch takes a number as a constant until it has changed


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("where", [None, MASK, MASK[:, None].bool(), PLANES > 99])
def test_normalization_matches_numpy(where, per_channel):
    image = PLANES.numpy().astype(np.float64)
    counted = True if where is None else where.bool().numpy().reshape(2, -1, *image.shape[2:])
    values = np.where(counted, image, np.nan)
    over = {"axis": (2, 3) if per_channel else (1, 2, 3), "keepdims": True}
    low, high = np.nanpercentile(values, [5, 80], **over)
    options = {"where": where, "per_channel": per_channel}
    found = F.percentile_normalize(PLANES.to(torch.uint16), 5, 80, clip=True, **options)
    np.testing.assert_allclose(found, ((image - low) / (high - low)).clip(0, 1), atol=1e-5)
    expected = (image - np.nanmean(values, **over)) / np.nanstd(values, **over)
    np.testing.assert_allclose(F.standardize(PLANES, **options), expected, atol=1e-5)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("padding", "mode"), [("constant", "grid-constant"), ("edge", "nearest"), ("reflect", "mirror")]
)
def test_affine_matches_scipy(padding, mode, order):
    cos, sin, slope = np.cos(np.radians(25)), np.sin(np.radians(25)), np.tan(np.radians(10))
    forward = np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [slope, 1]] @ np.diag([0.8, 1.3])
    back = np.linalg.inv(np.diag([1 / 2, 1]) @ forward @ np.diag([2, 1]))
    centre = (np.array(PLANES.shape[2:]) - 1) / 2
    offset = centre - back @ (centre + [1.5, -2])  # noqa: RUF005
    image = PLANES if order else PLANES.to(torch.uint16)
    expected = each_image(
        lambda x: ndimage.affine_transform(x, back, offset, order=order, mode=mode, cval=7), image
    )
    values = {"degrees": 25, "scale": (0.8, 1.3), "shear": 10, "translate": (1.5, -2)}
    options = {"interpolation": ("nearest", "linear")[order], "padding": padding, "fill": 7}
    found = F.affine(image, **values, spacing=(2, 1), **options)
    assert_close(found, expected, atol=2e-3 * order, rtol=0)


@pytest.mark.parametrize("padding", ["constant", "border", "reflection"])
def test_affine_equals_its_step_given_the_draws(padding):
    options = {"spacing": (2.0, 1.0, 1.0), "padding": padding}
    step = T.random_affine([20, 30, 40], (0.8, 1.2), 10, 2, fill=3, mask_fill=3, **options)
    step, batch = T.compose(step, masks="mask"), {"image": VOLUMES, "mask": VOLUMES.long()}
    drawn = {name.partition("/")[2]: v for name, v in T.drawn(step, batch, KEYS).items()}
    for option in ("degrees", "translate"):
        options[option] = tuple(drawn[f"{option}_{axis}"] for axis in "zyx")
    options |= {"scale": drawn["scale"], "shear": drawn["shear"], "fill": 3}
    found = {
        "image": F.affine(batch["image"], **options),
        "mask": F.affine(batch["mask"], interpolation="nearest", **options),
    }
    assert_close(found, step(batch, KEYS), rtol=0, atol=0)


def test_affine_leaves_unnamed_axes_exact():
    assert torch.equal(F.affine(VOLUMES), VOLUMES)
    assert torch.equal(
        F.affine(VOLUMES, degrees=30)[:, :, 2], F.affine(VOLUMES[:, :, 2], degrees=30)
    )


@pytest.mark.parametrize("sigma", [0.8, (0, 1.2, 0.4), (1.0, 2.0)])
def test_blur_finds_its_own_radius(sigma):
    sigmas = (0, *sigma)[-3:] if isinstance(sigma, tuple) else sigma
    expected = each_image(lambda x: ndimage.gaussian_filter(x, sigmas), VOLUMES)
    assert_close(F.blur(VOLUMES, sigma), expected, atol=1e-3, rtol=0)


def test_gamma_can_keep_each_channels_range():
    expected = each_image(
        lambda x: ((x - x.min()) / np.ptp(x)) ** 0.6 * np.ptp(x) + x.min(), PLANES - 99
    )
    assert_close(F.gamma(PLANES - 99, 0.6, keep_range=True), expected, atol=1e-3, rtol=0)


def test_noise_is_gaussian_and_follows_only_its_generator():
    image, generator, state = torch.ones(2, 1, 50, 60), seeded(1), torch.get_rng_state()
    first, second = (F.noise(image, 0.5, generator) for _ in range(2))
    assert stats.kstest(first.flatten(), "norm", (1, 0.5)).pvalue > 0.01
    assert np.abs(np.corrcoef(torch.cat([first, second]).flatten(1)) - np.eye(4)).max() < 0.06
    assert torch.equal(first, F.noise(image, 0.5, gl.random.keys(2, seeded(1))))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("draw", [gl.random.uniform, gl.random.normal])
def test_a_draw_takes_a_generator_with_a_count(draw):
    assert torch.equal(draw(seeded(1), 3, count=2), draw(gl.random.keys(2, seeded(1)), 3))
    with pytest.raises(TypeError, match="count="):
        draw(seeded(1), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.gain(PLANES, torch.ones(3)), r"factor has shape \(3,\)"),
        (lambda: F.gain(PLANES, (0.8, 1.2)), "factor=.* must be a number"),
        (lambda: F.gain(PLANES.numpy(), 2), "image must be a tensor"),
        (lambda: F.gamma(PLANES, 0), "exponent=0"),
        (lambda: F.standardize(PLANES[0]), "batch or channel axis"),
        (lambda: F.standardize(PLANES, where="mask"), "where must be a mask"),
        (lambda: F.standardize(PLANES, where=MASK.mT), "where has shape"),
        (lambda: F.percentile_normalize(PLANES, 99, 1), "lower=99"),
        (lambda: F.percentiles(PLANES, [101]), "q="),
        (lambda: F.affine(PLANES, degrees=(-30, 30)), "T.random_affine"),
        (lambda: F.affine(PLANES, scale=0), "scale=0"),
        (lambda: F.affine(PLANES, shear=90), "shear=90"),
        (lambda: F.affine(PLANES, translate=(1, 2, 3)), "translate has 3 values"),
        (lambda: F.affine(PLANES, spacing=(2, 1, 1)), "spacing="),
        (lambda: F.affine(PLANES, padding="wrap"), "padding="),
        (lambda: F.affine(PLANES, interpolation="cubic"), "interpolation="),
        (lambda: F.affine(PLANES.byte(), interpolation="nearest", fill=-1), "fill=-1"),
        (lambda: F.blur(PLANES, torch.ones(2)), "radius="),
        (lambda: F.blur(PLANES, -1), "sigma=-1"),
        (lambda: F.noise(PLANES, -1), "std=-1"),
        (lambda: F.noise(PLANES, 1, 0), "rng must be"),
        (lambda: F.noise(PLANES, 1, KEYS[:1]), "rng has shape"),
        (lambda: F.shift_channels(PLANES, 0.5), "shifts=0.5"),
        (lambda: F.project(VOLUMES, "maximum"), "mode="),
        (lambda: F.adjust_color(PLANES.byte(), white=1), "white=1"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
