"""Gradients pass `gradcheck` or match a formula, and stay finite on blank and clipped patches."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms import functional as F
from tests.steps import STEPS, VOLUMES_ONLY, make, make_batch
from tests.transforms.test_functional import CALLS

KEYS = gl.random.keys(4, 0)
# Percentiles are selected in float32, and counts jump. They are compared with plain formulas.
BY_FORMULA = ("percentile", "random_poisson_noise")
IN_WHOLE_VOXELS = ("cutout", "lower_resolution", "shift_channels", "affine shear")


def random_like(values, seed):
    return torch.rand(values.shape, generator=torch.Generator().manual_seed(seed))


def distinct(image):
    """No ties, and no value near the limits of the steps."""
    return 20 + 200 * random_like(image, 0)


def gradient(function, values):
    """Of a weighted sum of the result. It must be the same result as without gradients."""
    values = values.clone().requires_grad_()
    result = function(values)
    assert_close(result, function(values.detach()), rtol=0, atol=0, equal_nan=True)
    return torch.autograd.grad((result * random_like(result, 1)).sum(), values)[0]


class InFloat64(TorchFunctionMode):
    """The kernels compute in float32, which is too coarse for finite differences."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.float:
            return args[0].double()
        args = [torch.float64 if each is torch.float32 else each for each in args]
        return function(*args, **kwargs or {})


def gradcheck(function, values):
    with InFloat64():
        inputs = [values.double().requires_grad_()]
        torch.autograd.gradcheck(function, inputs, atol=1e-8, rtol=1e-3, fast_mode=True)


def hard_patches(image):
    """Black, blank, clipped at both ends, and gray."""
    patches = [0 * image[0], 0 * image[0] + 77, (image[0] * 2 - 150).clamp(0, 255)]
    return torch.stack([*patches, image[0, :1].expand_as(image[0])])


@pytest.mark.parametrize("name", STEPS)
def test_a_steps_gradient_is_right_and_finite(name):
    step, batch = make(name), make_batch(3 if name in VOLUMES_ONLY else 2)

    def function(image):
        return step(batch | {"image": image}, KEYS)["image"]

    image = distinct(batch["image"])
    if not name.startswith(BY_FORMULA):
        gradcheck(function, image / 500 if name == "apply drawn" else image)  # kornia clips at 1
    assert gradient(function, hard_patches(image)).isfinite().all()


@pytest.mark.parametrize("name", CALLS)
def test_a_functions_gradients_are_right_and_finite(name):
    call, values = CALLS[name]
    image, values = distinct(make_batch(2, size=2)["image"]), torch.tensor(values).float()
    if not name.startswith(BY_FORMULA):
        gradcheck(lambda x: call(x, values), image)
    for patches in hard_patches(image).split(2):
        assert gradient(lambda x: call(x, values), patches).isfinite().all()
        if name not in IN_WHOLE_VOXELS:
            assert gradient(functools.partial(call, patches), values).isfinite().all()
    if name not in IN_WHOLE_VOXELS:
        gradcheck(functools.partial(call, image), values + 0.03)


@pytest.mark.parametrize("per_channel", [True, False])
def test_percentiles_have_the_gradient_of_torchs_quantiles(per_channel):
    image = distinct(make_batch(2)["image"])
    where = random_like(image, 3) > 0.5
    step = T.percentile_normalize(0, 80, clip=not per_channel, where="m", per_channel=per_channel)

    def plain(x):
        rows = torch.where(where, x, torch.nan).view(4, 3 if per_channel else 1, -1)
        low, high = rows.nanquantile(torch.tensor([0, 0.8]), dim=2)[..., None, None]
        scaled = (x - low) / (high - low)
        return scaled if per_channel else scaled.clamp(0, 1)

    found = gradient(lambda x: step({"image": x, "m": where}, KEYS)["image"], image)
    assert_close(found, gradient(plain, image), atol=1e-5, rtol=1e-3)


def test_equal_voxels_share_a_percentiles_gradient():
    image = torch.tensor([[[[0.0, 0, 0, 0, 5, torch.inf]]]], requires_grad=True)
    low, highest = F.percentiles(image, [10, 100]).flatten()
    assert (low, highest) == (0, torch.inf)
    assert torch.autograd.grad(low, image)[0].flatten().tolist() == [0.25] * 4 + [0, 0]


def test_gamma_at_zero_has_the_slope_of_the_identity_or_none():
    zeros = torch.zeros(3, 1, 1, 1, requires_grad=True)
    F.gamma(zeros, torch.tensor([0.5, 1, 2])).sum().backward()
    assert zeros.grad.flatten().tolist() == [0, 1, 0]


def test_shot_noise_passes_the_gradient_on():
    image, step = make_batch(2)["image"] - 50, T.random_poisson_noise((0.01, 3))
    assert_close(gradient(lambda x: step(x, KEYS), image), gradient(lambda x: x, image))


def test_a_warp_can_be_learned_from_the_identity():
    image = make_batch(2)["image"]
    following = torch.nn.functional.pad(image[..., 1:], (0, 1))
    found = gradient(lambda shift: F.affine(image, translate=(0, shift)), torch.zeros(4))
    assert_close(
        found, ((image - following) * random_like(image, 1)).sum((1, 2, 3)), atol=0.1, rtol=0
    )


def test_vectors_of_no_length_have_a_finite_gradient():
    step, image = T.compose(T.random_affine(30), vectors="flow"), make_batch(2)["image"]
    flow = (image[:, :2] - 150).clamp(min=0)
    assert (
        gradient(lambda f: step({"image": image, "flow": f}, KEYS)["flow"], flow).isfinite().all()
    )
