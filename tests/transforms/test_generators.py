"""A torch generator stands wherever keys do."""

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from tests.steps import CountingBackend

IMAGE = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
TURN = T.compose(T.random_flip(), T.random_quarter_turn())
CALLS = {
    "step": T.random_noise(),
    "compose": TURN,
    "tuple": lambda image, keys: TURN((image, 1), keys),
    "repeat": T.repeat(TURN, 2),
    "views": T.views(a=TURN, b=T.repeat(TURN, 2)),
    "drawn": lambda image, keys: T.drawn(TURN, image, keys),
}


def seeded():
    return torch.Generator().manual_seed(5)


@pytest.mark.parametrize("name", CALLS)
def test_each_call_takes_one_set_of_keys_from_the_generator(name):
    call, generator, twin, before = CALLS[name], seeded(), seeded(), torch.get_rng_state()
    for _ in range(2):
        assert_close(call(IMAGE, generator), call(IMAGE, gl.random.keys(3, twin)), rtol=0, atol=0)
    assert torch.equal(generator.get_state(), twin.get_state())
    assert torch.equal(torch.get_rng_state(), before)


def test_generators_and_keys_share_one_graph():
    backend, generator, twin = CountingBackend(), seeded(), seeded()
    compiled = T.compile(T.random_gain((1, 2)), backend=backend)
    for image in (IMAGE, IMAGE, IMAGE[:1]):
        assert_close(compiled(image, generator), compiled(image, gl.random.keys(len(image), twin)))
    assert len(backend.graphs) == 1


def test_a_draw_is_undone_with_keys_and_not_with_the_generator_that_made_it():
    generator = seeded()
    turned = TURN(IMAGE, generator)
    with pytest.raises(TypeError, match="keys"):
        T.invert(TURN)(turned, generator)
    assert torch.equal(T.invert(TURN)(turned, gl.random.keys(len(IMAGE), seeded())), IMAGE)
