"""Pictures, printing, and the tutorial in a real kernel."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from tests import stores

NAMES = ["<b>DAPI", r"$\broken$"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def source(tmp_path):
    mask = np.zeros((3, 8, 10), "u1")
    mask[1, 2:4, 3:6] = 1
    data = stores.values((2, 3, 8, 10), "float32")
    stores.write_image(tmp_path, data, "czyx", NAMES, {"cells": (mask, "zyx")})
    fields = {"image": tmp_path, "cells": gl.images(tmp_path, label="cells")}
    return gl.patches(fields, (3, 8, 10), gl.anywhere(4))


def test_the_picture_shows_the_batch_before_and_after(source, tmp_path):
    flip = T.compose(T.random_flip(axes=(-1,), p=1), masks=["cells"])
    figure = gl.show(source, flip, z=["middle", 0], samples=2)
    figure.savefig(tmp_path / "picture.png")
    axes = np.reshape(figure.axes, (2, 2, 2, 2))  # stage, depth, channel, sample
    assert axes[1, 0, 1, 0].get_ylabel().startswith(f"after: image\n{NAMES[1]}\nz: middle")
    before, after = (axis.images[0].get_array() for axis in axes[:, 0, 1, 0])
    np.testing.assert_array_equal(after, before[:, ::-1])
    assert np.corrcoef(before.ravel(), source[0]["image"][1, 1].ravel())[0, 1] > 0.99
    outlines = [
        np.reshape(axis.collections[0].get_segments(), (-1, 2)) for axis in axes[:, 0, 0, 0]
    ]
    assert [(*o.min(0), *o.max(0)) for o in outlines] == [
        (2.5, 1.5, 5.5, 3.5),
        (3.5, 1.5, 6.5, 3.5),
    ]
    assert not axes[0, 1, 0, 0].collections[0].get_segments()


def test_colour_projections_and_mistakes():
    tiles = torch.randint(256, (3, 3, 5, 5), dtype=torch.uint8)
    np.testing.assert_allclose(
        gl.show(tiles).axes[2].images[0].get_array() * 255, tiles[2].permute(1, 2, 0), atol=1e-3
    )
    volume = torch.zeros(1, 1, 4, 3, 3)
    volume[0, 0, 0, 1] = 1
    assert gl.show(volume, z="max").axes[0].images[0].get_array().sum() == 3
    for options, message in [({"z": 4}, "below 4"), ({"masks": "m"}, "no image 'm'")]:
        with pytest.raises(ValueError, match=message):
            gl.show(volume, **options)


def test_things_print_what_they_are_as_plain_text(source):
    loader = gl.Loader(gl.concat([source]), 2, T.compile(T.random_flip()), device="cpu")
    for part in (
        "2 batches of 2 on cpu",
        "'z': 3",
        "float32",
        "<b>DAPI",
        "random_flip",
        "anywhere(4)",
    ):
        assert part in repr(loader)
    assert not any(hasattr(each, "_repr_html_") for each in (loader, source, loader.explain()))


def test_twenty_pipelines_with_other_numbers_share_one_graph(source):
    compilations = 0
    for n in range(1, 21):
        steps = (
            T.random_affine(n, (1, 1 + n / 50), p=n / 20),
            T.random_gain((1, n)),
            T.random_noise(n),
        )
        augment = T.compile(T.compose(*steps, masks=["cells"]), backend="eager")
        loader = gl.Loader(source, 2, augment, device="cpu")
        loader.peek()
        compilations += loader.explain().compilations
    assert compilations == 1


def test_standardized_colours_with_no_dark_pixel_are_not_drawn_black():
    bright = torch.linspace(0, 2.5, 192).view(1, 3, 8, 8)
    assert gl.show(bright, rgb=True).axes[0].images[0].get_array().max() == 1


def drawn_lines(axis):
    return [line.get_xydata().tolist() for line in axis.lines]


def test_ragged_points_and_boxes_are_drawn_on_their_own_sample():
    batch = {
        "image": torch.rand(2, 1, 6, 9),
        "at": torch.tensor([[1.0, 2], [3, 20]]),
        "boxes": torch.tensor([[[0.0, 1], [2, 4]]] * 2),
        "batch": torch.tensor([1, 1]),
        "ptr": torch.tensor([0, 0, 2]),
    }
    flip = T.compose(T.random_flip(-1, p=1), points="at", boxes="boxes")
    empty, before, _, after = gl.show(batch, flip).axes
    assert drawn_lines(empty) == [[]]
    assert drawn_lines(before)[:2] == [[[2, 1], [20, 3]], [[1, 0], [4, 0], [4, 2], [1, 2], [1, 0]]]
    assert drawn_lines(after)[0] == [[6, 1], [-12, 3]]
    assert after.get_xlim() == (-0.5, 8.5)


def test_a_slice_shows_only_the_points_in_it():
    batch = {"image": torch.rand(1, 1, 3, 6, 9), "at": torch.tensor([[[0.0, 1, 2], [1.2, 3, 4]]])}
    middle, projected = gl.show(batch, points="at", z=["middle", "max"]).axes
    assert (drawn_lines(middle), drawn_lines(projected)) == ([[[4, 3]]], [[[2, 1], [4, 3]]])
    with pytest.raises(ValueError, match="boxes= lists 'image'"):
        gl.show(batch, boxes="image")


def test_a_generator_decides_the_picture(source):
    generator, step = torch.Generator().manual_seed(0), T.random_noise(9)
    figures = [
        gl.show(source, step, samples=1, seed=g)
        for g in (generator.clone_state(), generator, generator)
    ]
    first, same, other = (figure.axes[-1].images[0].get_array() for figure in figures)
    assert np.array_equal(first, same) and not np.array_equal(first, other)
