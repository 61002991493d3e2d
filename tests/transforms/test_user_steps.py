"""`T.warp` and `@T.step`, against scikit-image, SciPy and NumPy."""

import copy
import inspect
import pickle
import sys

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage, stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.cuda_codegen import generate
from tests.steps import CountingBackend, make_batch, positions, solarize, swirl, unswirl

KEYS = gl.random.keys(4, 0)
IMAGE = torch.zeros(2, 1, 8, 9)
GAIN = 2


def swirl_step(strength=(1, 3), **options):
    return T.warp(swirl, unswirl, axes=(-2, -1), strength=strength, **options)


def scikit_swirl(plane, strength, order=1):
    centre = (np.array(plane.shape[::-1]) - 1) / 2
    return skimage.transform.swirl(
        plane, centre, strength, 40, order=order, mode="edge", clip=False, preserve_range=True
    )


def assert_swirls_as_scikit_image(run, step, batch):
    result = run(batch, KEYS)
    strengths = T.drawn(step, batch, KEYS)["0.warp/strength"].tolist()
    assert len(set(strengths)) == 4
    for name, order in (("image", 1), ("mask", 0)):
        planes = batch[name].float().view(4, -1, 12, 15).numpy()
        expected = [[scikit_swirl(p, strengths[i], order) for p in planes[i]] for i in range(4)]
        np.testing.assert_allclose(result[name].float().view(planes.shape), expected, atol=2e-3)
    assert result["mask"].dtype == batch["mask"].dtype


@pytest.mark.parametrize("ndim", [2, 3])
def test_a_swirl_matches_scikit_image(ndim):
    step = T.compose(swirl_step(padding="border"), masks="mask")
    assert_swirls_as_scikit_image(step, step, make_batch(ndim))


@pytest.mark.inductor
def test_inductor_compiles_a_users_steps_once_for_all_numbers():
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for strength, threshold in [((1, 3), 300), ((-2, -1), (400, 500))]:  # it inverts nothing
        step = T.compose(swirl_step(strength, padding="border"), solarize(threshold), masks="mask")
        assert_swirls_as_scikit_image(T.compile(step), step, make_batch(2))
    step = T.compose(swirl_step(padding="border", p=0.5), solarize((50, 99)), masks="mask")
    assert_close(T.compile(step)(make_batch(2), KEYS), step(make_batch(2), KEYS), atol=2e-3, rtol=0)
    assert graphs["unique_graphs"] == before + 1


def test_a_warp_of_a_volume_matches_scipy():
    def bend(coords, shape, depth=1.5):
        z, y, x = coords
        return z + depth * torch.sin(x / shape[2] * 6), y * 0.9, x + 0.5 * z

    image = make_batch()["image"]
    z, y, x = np.indices((5, 12, 15)) - np.reshape([2, 5.5, 7], (3, 1, 1, 1))
    source = [z + 1.5 * np.sin(x / 15 * 6) + 2, y * 0.9 + 5.5, x + 0.5 * z + 7]
    expected = ndimage.map_coordinates(image[1, 2], source, order=1, mode="grid-constant", cval=7)
    np.testing.assert_allclose(T.warp(bend, fill=7)(image)[1, 2], expected, atol=2e-3)


def test_a_warp_resamples_once_with_its_neighbours():
    image = make_batch(2)["image"]
    there = swirl_step(2), T.random_affine((30, 30))
    back = T.random_affine((-30, -30)), swirl_step(-2)
    assert_close(T.compose(*there, *back)(image), image, atol=5e-3, rtol=0)
    assert (T.compose(*there, T.random_gain(1), *back)(image) - image).abs().mean() > 10


@pytest.mark.inductor
def test_on_cuda_a_warp_and_a_step_are_fused_with_their_neighbours(monkeypatch):
    # Only built-in steps have a description, which `generate` searches for colour steps.
    monkeypatch.setattr("gpuload.transforms.compiling.direct.fingerprint.describe", repr)
    image = torch.empty(8, 2, 8, 96, 96, device="meta")
    code = generate(T.compose(swirl_step(), T.random_flip(), solarize()), {"image": image})
    assert code.external == []
    assert code.allocated < 1.5 * image.nbytes  # no second image


def test_points_follow_a_warp_and_invert_undoes_it():
    points = torch.rand(4, 5, 2, generator=torch.Generator().manual_seed(0)) * 10 + 10
    batch = {"image": positions((31, 34)), "points": points}
    step = T.compose(T.random_flip(), swirl_step((0.5, 1), p=0.7), points="points")
    assert len(T.drawn(step, batch, KEYS)["1.warp/applied"].unique()) == 2
    result = step(batch, KEYS)
    for image, moved, original in zip(result["image"], result["points"], points, strict=True):
        shown = [ndimage.map_coordinates(channel, moved.T, order=1) for channel in image]
        np.testing.assert_allclose(np.transpose(shown), original, atol=0.05)
    inverse = T.invert(step, points="points")
    for run in (inverse, T.compile(inverse, backend="eager")):
        back = run(result, KEYS)
        assert_close(back["points"], points, atol=1e-3, rtol=0)
        core = (..., slice(8, 24), slice(8, 24))
        assert_close(back["image"][core], batch["image"][core], atol=0.1, rtol=0)


def test_a_step_draws_its_parameters_for_each_sample_and_shares_them_among_images():
    image = make_batch(2, size=300)["image"] / 250
    batch, keys = {"a": image, "b": image, "c": image}, gl.random.keys(300, 0)
    step = solarize((0.2, 0.8), p=0.5, on=["a", "b"], channels=1)
    drawn = T.drawn(step, batch, keys)
    threshold, applied = (drawn[f"solarize/{n}"].view(-1, 1, 1) for n in ("threshold", "applied"))
    assert stats.kstest(threshold.flatten(), "uniform", (0.2, 0.6)).pvalue > 0.001
    expected = image.numpy().copy()
    expected[:, 1] = np.where(applied & (image[:, 1] > threshold), 1 - image[:, 1], image[:, 1])
    expected = torch.from_numpy(expected)
    assert_close(step(batch, keys), {"a": expected, "b": expected, "c": image})


def test_a_steps_own_draws_are_independent_of_p():
    @T.step
    def uniform(image, keys):
        return gl.random.uniform(keys, image.shape[1:])

    values = uniform(p=0.3)(-torch.ones(3000, 1, 1, 1), gl.random.keys(3000, 0))
    assert stats.kstest(values[values >= 0], "uniform").pvalue > 0.001


def test_static_parameters_arrive_as_they_are():
    @T.step(static="size")
    def box_blur(image, size=3, pad=True):
        return torch.nn.functional.avg_pool2d(image, size, 1, size // 2, count_include_pad=pad)

    image = make_batch(2)["image"]
    for size in (3, 5):
        expected = ndimage.uniform_filter(image, (1, 1, size, size), mode="constant")
        result = T.compile(box_blur(size), backend="eager")(image)
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_functions_that_work_in_place_corrupt_nothing():
    @T.step
    def brighten(image, amount=1):
        amount *= 2
        image += amount
        return image

    def mirror(coords):
        return [each.neg_() for each in coords]

    ones = torch.ones(2, 1, 3, 4)
    assert (brighten(on=["a", "b"])({"a": ones, "b": ones})["b"] == 3).all()
    assert (ones == 1).all()
    assert_close(T.warp(mirror)(positions((3, 4))), positions((3, 4)).flip(2, 3))


def test_compiled_steps_follow_changes_to_a_users_code(monkeypatch):
    def scale(image):
        return image * GAIN

    backend = CountingBackend()
    compiled = T.compile(T.step(scale)(), backend=backend)
    assert (compiled(IMAGE + 1) == 2).all()
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 3)
    assert (compiled(IMAGE + 1) == 3).all()
    scale.__code__ = (lambda image: image * 5).__code__  # as a notebook's autoreload does
    assert (compiled(IMAGE + 1) == 5).all()


def test_an_edited_notebook_cell_compiles_anew():
    """The functions have the same name, module and line, and the old ones are garbage."""
    cell = """
def shift(coords):
    return coords[0], coords[1] + {0}

@T.step
def scale(image):
    return image * {0}
"""
    image, names = positions((2, 5)), {"T": T, "__name__": "__main__"}
    for number in (1, 2):
        exec(cell.format(number), names)
        step = T.compose(T.warp(names["shift"]), names["scale"]())
        assert T.compile(step, backend="eager")(image)[0, 1, 0, 0] == number * number


def _undecorated(image, amount=(1, 2)):
    return image + amount


@pytest.mark.parametrize("step", [solarize(0.1), T.step(_undecorated)(), swirl_step()])
def test_pickles_and_copies_keep_the_structure(step):
    for other in (pickle.loads(pickle.dumps(step)), copy.deepcopy(step)):
        assert other.structure == step.structure


def test_they_print_and_document_themselves():
    assert repr(solarize((0.1, 0.2), p=0.5)) == "solarize(threshold=(0.1, 0.2), p=0.5)"
    assert repr(T.warp(swirl, strength=2)) == "warp(to_input=swirl, strength=2)"
    assert list(inspect.signature(solarize).parameters) == ["threshold", "p", "channels", "on"]
    assert solarize.__doc__.startswith("Invert")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: solarize(treshold=1), "solarize: .*'treshold'.*'threshold'"),
        (lambda: solarize((2, 1)), "threshold=.*lower first"),
        (lambda: solarize((1, 2, 3)), "threshold=.*static="),
        (lambda: T.compose(solarize), r"solarize\(\.\.\.\)"),
        (lambda: T.step(lambda image, p: image), r"\['p'\].*rename"),
        (lambda: T.step(lambda: 0), "with an argument"),
        (lambda: T.step(_undecorated, static="size"), r"static= lists \['size'\]"),
        (lambda: T.step(_undecorated, static="amount")([1]), "hashable"),
        (lambda: T.warp(swirl), "swirl: missing.*'strength'"),
        (lambda: T.warp(swirl, strength=1, raduis=2), "swirl: .*'raduis'.*'radius'"),
        (lambda: T.warp(swirl, lambda coords: coords, strength=1), "<lambda>: .*'strength'"),
        (lambda: T.warp(lambda coords, fill=1: coords), r"\['fill'\].*rename"),
        (lambda: T.invert(T.warp(swirl, strength=1)), "inverted without to_output="),
        (lambda: T.read_size(swirl_step(), (8, 8)), "how far swirl reads"),
    ],
)
def test_mistakes_in_making_a_step_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (T.step(lambda image: None)(), "return the image, not a NoneType"),
        (T.step(lambda image: image.mT)(), r"shape \(2, 1, 8, 9\).*\(2, 1, 9, 8\)"),
        (T.step(lambda image, by=1: image.roll(by, -1))(), r"\['by'\] as tensors.*static="),
        (T.warp(lambda coords: coords[:1]), "2 axes, not 1 values"),
        (T.warp(lambda coords: coords[0] + coords[1]), "not a Tensor"),
        (T.warp(lambda coords: (0, coords[1])), "tensors, not a int"),
        (T.warp(lambda coords: (coords[0].mT, coords[1])), r"\(1, 1, 8\).*\(2, 8, 9\)"),
        (T.compose(T.warp(swirl, strength=1), points="at"), "points or boxes without to_output="),
    ],
)
def test_mistakes_in_a_function_are_named(step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step({"image": IMAGE, "at": torch.ones(2, 2)})


def test_a_2d_map_on_a_volume_suggests_axes_also_when_compiled():
    step = T.warp(swirl, strength=1)
    for run in (step, T.compile(step, backend="eager")):
        with pytest.raises(ValueError, match=r"3 axes.*axes=\(-2, -1\)"):
            run(IMAGE[:, :, None])
