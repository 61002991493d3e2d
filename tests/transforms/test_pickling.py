"""A recipe is stored as its public calls."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests import steps

KEYS = gl.random.keys(4, 0)
IMAGE = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def power(image, exponent=2, gain=(1, 2)):
    return image**exponent * gain


class Model(torch.nn.Module):
    """Its recipe refers back to it."""

    def __init__(self):
        super().__init__()
        self.gain = 2
        self.augment = T.compile(T.compose(T.apply(self.scale)), backend="eager")

    def scale(self, image):
        return image * self.gain


def recipes():
    flip = T.compose(T.random_flip(), T.random_crop(6), masks=["mask"])
    return {
        "views": T.views(b=T.repeat(flip, 2), a=T.compile(flip)),
        "invert": T.invert(T.random_affine(30), (8, 8), images="image", valid="seen"),
        "repeat": T.compile(T.repeat(flip, 3)),
        "undecorated step": T.step(power, static="exponent")(3, p=0.5),
        "kernel": T.apply(T.functional.gain, draw={"factor": (1, 2)}),
    }


def names_in(data):
    """Every name of gpuload's that loading a pickle looks up."""
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {(module, name) for module, name in found if module.startswith("gpuload")}


def test_pickles_hold_only_public_names():
    everything = [*map(steps.make, steps.STEPS), *recipes().values()]
    public = {(module.__name__, name) for module in (T, T.functional) for name in module.__all__}
    found = names_in(pickle.dumps(everything))
    assert {(T.__name__, name) for name in ("compile", "invert", "step", "warp")} < found <= public


@pytest.mark.parametrize("name", recipes())
def test_a_saved_or_copied_recipe_gives_the_same_batch(name):
    recipe, batch = recipes()[name], {"image": IMAGE, "mask": IMAGE > 0.5}
    batch = batch if name in ("views", "repeat") else IMAGE
    torch.save({"recipe": recipe}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)["recipe"]
    with torch.compiler.set_stance("force_eager"):
        for other in (loaded, copy.deepcopy(recipe)):
            assert repr(other) == repr(recipe)
            assert_close(other(batch, KEYS), recipe(batch, KEYS), rtol=0, atol=0)


def test_the_defaults_are_stored():
    make, _ = T.random_flip().__reduce__()
    assert make.keywords == {"axes": None, "p": 0.5, "on": None}


def test_arguments_that_change_later_do_not_change_the_recipe():
    scale, center, entries = [[0.5, 0.7], [1, 2]], np.array([0.1, 0.2, 0.3]), {"image": IMAGE}
    axes = (axis for axis in [-1])
    members = T.random_zoom(scale), T.normalize(center, 2), T.random_flip(axes)
    recipe = T.compose(*members, images=entries.keys())
    expected = recipe(IMAGE, KEYS)
    scale[0][0], center[0], entries["other"] = 0.1, 9, IMAGE
    assert torch.equal(pickle.loads(pickle.dumps(recipe))(IMAGE, KEYS), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_copy_of_a_model_has_a_recipe_of_its_own(duplicate):
    model = Model()
    other = duplicate(model)
    other.gain = 3
    assert torch.equal(other.augment.uncompiled(IMAGE), IMAGE * 3)
    assert torch.equal(duplicate(model.augment).uncompiled(IMAGE), IMAGE * 2)
