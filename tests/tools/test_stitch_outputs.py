"""Predictions as OME-Zarr, opened by other programs; smaller predictions; passes; memory."""

import gc

import iohub
import numpy as np
import pytest
import torch
import zarr
from ome_zarr import writer
from ome_zarr.format import FormatV04, FormatV05
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import open_ome_zarr

import gpuload as gl

DATA = np.random.default_rng(0).random((2, 1, 3, 300, 271), np.float32)


def run(tiles, path, model=lambda image: image, **options):
    with gl.stitch(tiles, path, **options) as stitcher:
        for batch in gl.Loader(tiles, 8, device="cpu"):
            stitcher.add(batch, model(batch["image"]))
    return stitcher


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["0.4", "0.5"])
def plate(tmp_path, request):
    path = tmp_path / "plate.zarr"
    scale = [iohub.ngff.TransformationMeta(type="scale", scale=[1, 1, 2, 0.5, 0.5])]
    with iohub.open_ome_zarr(path, "hcs", "w", ["GFP"], version=request.param) as store:
        for number, (row, column) in enumerate(["A1", "B2"]):
            store.create_position(row, column, "0").create_image(
                "0", DATA + number, transform=scale
            )
    return path


def test_a_plate_opens_in_other_programs(plate, tmp_path):
    tiles = gl.patches(gl.images(plate), (128, 128), gl.grid(16))
    run(tiles, out := tmp_path / "out.zarr", ome=True, channels=["nuclei"])
    assert type(open_ome_zarr(zarr.open_group(out, mode="r"))).__name__ == "HCS"
    with iohub.open_ome_zarr(out) as store:
        assert store.channel_names == ["nuclei"]
        assert store["B/2/0"].scale == [1, 1, 2, 0.5, 0.5]
        np.testing.assert_allclose(store["B/2/0/0"][:], DATA + 1, atol=1e-6)
    finest, coarser = next(Reader(parse_url(out / "A/1/0"))()).data
    means = DATA[..., :270].reshape(2, 1, 3, 150, 2, 135, 2).mean((4, 6))
    np.testing.assert_allclose(coarser[..., :135], means, atol=1e-6)
    assert (finest.shape, coarser.shape[-1]) == (DATA.shape, 136)


def test_a_heatmap_has_the_scale_of_its_tiles(tmp_path):
    slide = gl.images(DATA[0, 0, 0].T, axes="xy", spacing={"y": 0.25, "x": 0.25})
    tiles = gl.patches(slide, {"x": 20, "y": 10}, gl.grid(), spacing=0.5)
    run(tiles, out := tmp_path / "out.zarr", lambda image: image.mean((1, 2, 3)), ome=True)
    assert type(open_ome_zarr(zarr.open_group(out, mode="r"))).__name__ == "Image"
    heatmap = gl.images(out)[0]
    assert (heatmap.spacing, heatmap.offset) == ({"y": 5, "x": 10}, {"y": 2.375, "x": 4.875})
    means = DATA[0, 0, 0, :, :240].reshape(15, 20, 6, 40).mean((1, 3))
    np.testing.assert_allclose(np.asarray(heatmap)[0, :, :6], means, atol=0.005)
    with iohub.open_ome_zarr(out) as store:
        assert store["0"].shape == (1, 15, 7)


def test_a_scale_is_written_without_rounding_errors(tmp_path):
    slide = gl.images(DATA[0, 0, 0], axes="yx", spacing={"y": 0.47, "x": 0.47})
    tiles = gl.patches(slide, (32, 32), gl.grid(), spacing=1)
    run(tiles, out := tmp_path / "out.zarr", lambda image: image.mean((1, 2, 3)), ome=True)
    assert gl.images(out)[0].spacing == {"y": 32, "x": 32}


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_label_is_added_and_nothing_else_changes(plate, consolidated):
    if consolidated:
        zarr.consolidate_metadata(str(plate))
    tiles = gl.patches(gl.images(plate), (3, 128, 128), gl.grid())
    run(tiles, plate, lambda image: image > 0.5, label="first")
    before = files(plate)
    run(tiles, plate, lambda image: (image * 9).long(), label="second", dtype="u2")
    changed = {path.name for path, content in before.items() if files_equal(path, content) is False}
    assert changed <= {"zarr.json", ".zattrs", ".zmetadata"}
    assert gl.images(plate).labels == ["first", "second"]
    np.testing.assert_array_equal(gl.images(plate, label="first")[0], DATA > 0.5)
    group = zarr.open_group(plate, mode="r")
    np.testing.assert_array_equal(group["B/2/0/labels/second/0"], ((DATA + 1) * 9).astype(int))
    assert type(open_ome_zarr(group["A/1/0/labels/second"])).__name__ in ("ImageLabel", "Image")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        gl.stitch(tiles, plate, label="first")
    assert [path.name for path in plate.parent.iterdir()] == ["plate.zarr"]


def files_equal(path, content):
    return content == (path.is_file() and path.read_bytes())


@pytest.mark.parametrize("format", [FormatV04(), FormatV05()])
def test_a_label_from_a_coarser_reading_has_the_image_s_levels(tmp_path, format):
    blocks = np.random.default_rng(0).integers(0, 9, (8, 6)).astype("u1")
    data = blocks.repeat(32, 0).repeat(32, 1)
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=format.zarr_format)
    writer.write_image(data.astype("f4"), group, axes="yx", fmt=format)
    tiles = gl.patches(gl.images(path, level=1), (32, 32), gl.grid())
    run(tiles, path, lambda image: image[..., 8::16, 8::16], label="blocks", dtype="u1")
    open_ome_zarr(zarr.open_group(path, mode="r"))
    image, _, label = Reader(parse_url(path))()
    assert [each.shape for each in label.data] == [each.shape for each in image.data]
    for level, array in enumerate(label.data):
        np.testing.assert_array_equal(array, data[:: 2**level, :: 2**level])


def test_a_run_that_fails_leaves_the_store_as_it_was(plate):
    tiles = gl.patches(gl.images(plate), (3, 300, 271), gl.grid())
    run(tiles, plate, lambda image: image > 0.9, label="a")
    before, batch = files(plate), gl.Loader(tiles, 1, device="cpu").peek()
    with (
        pytest.raises(ValueError, match="have not been added"),
        gl.stitch(tiles, plate, label="a", overwrite=True) as stitcher,
    ):
        stitcher.add(batch, batch["image"] > 0.5)
    with pytest.raises(ValueError, match="one channel of integers"):
        run(tiles, plate, label="b")
    del stitcher
    gc.collect()
    assert files(plate) == before


def test_a_pyramid_has_no_classes_between_those_that_came_as_floats(tmp_path):
    classes = np.where(DATA[0, 0, 0, :, :270] > 0.5, 3.0, 1.0)
    run(gl.patches(classes, (150, 135), gl.grid()), tmp_path / "out", ome=True, dtype="u1")
    np.testing.assert_array_equal(zarr.open(tmp_path / "out/1")[0], classes[1::2, 1::2])


def test_a_plate_keeps_its_layout_and_metadata(tmp_path):
    rows, columns = ([{"name": name} for name in names] for names in ("ABCD", "123"))
    wells = [
        {"path": f"{'ABCD'[row]}/{column + 1}", "rowIndex": row, "columnIndex": column}
        for row, column in [(3, 2), (1, 0), (0, 1)]
    ]
    layout = {"name": "screen", "acquisitions": [{"id": 4}, {"id": 7}], "field_count": 2}
    layout |= {"version": "0.4", "rows": rows, "columns": columns, "wells": wells}
    plate = zarr.create_group(tmp_path / "in.zarr", zarr_format=2, attributes={"plate": layout})
    fields = [{"path": "0", "acquisition": 4}, {"path": "1", "acquisition": 7}]
    pyramid = {"axes": ["y", "x"], "datasets": [{"path": "0"}]}
    for well in wells:
        group = plate.create_group(well["path"], attributes={"well": {"images": fields}})
        for name in "01":
            image = group.create_group(name, attributes={"multiscales": [pyramid]})
            image.create_array("0", data=np.ones((4, 6), "u1"))
    tiles = gl.patches(gl.images(tmp_path / "in.zarr")[1:4], (4, 6), gl.grid())
    run(tiles, tmp_path / "out.zarr", ome=True)
    result = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert result.attrs["ome"]["plate"] == layout | {"version": "0.5", "wells": wells[:2]}
    assert result["D/3"].attrs["ome"]["well"]["images"] == fields[1:]
    assert result["B/1"].attrs["ome"]["well"]["images"] == fields


def test_half_resolution_a_centre_slice_and_a_margin():
    volume = DATA[0, 0, :, :64, :48]
    images = gl.images(volume, axes="zyx")
    tiles = gl.patches(images, (32, 32), gl.grid(8))
    result = run(tiles, None, lambda image: image[..., ::2, ::2]).result
    np.testing.assert_allclose(result[:, 0], volume[:, ::2, ::2], atol=1e-6)
    tiles = gl.patches(images, (3, 32, 32), gl.grid())
    result = run(tiles, None, lambda image: image[:, :, 1]).result
    np.testing.assert_allclose(result[0], volume * [[[0]], [[1]], [[0]]], atol=1e-6)
    tiles = gl.patches(images, (1, 32, 32), gl.grid(), read_size=(3, 40, 40), pad="edge")
    for model in (lambda image: image, lambda image: image[:, :, 1]):
        np.testing.assert_allclose(run(tiles, None, model).result[0], volume, atol=1e-6)
    with pytest.raises(ValueError, match="read_size="):
        run(tiles, None, lambda image: image[..., :30, :30])


def test_scores_of_overlapping_tiles_are_averaged():
    tiles = gl.patches(np.arange(8.0).repeat(4).reshape(8, 4), (4, 4), gl.grid((2, 0)))
    result = run(tiles, None, lambda image: image.mean((2, 3)), blend="mean").result
    assert result[0, :, 0].tolist() == [1.5, 2.5, 4.5, 5.5]


def test_passes_are_averaged_and_all_are_needed():
    tiles = gl.patches([DATA[0, 0, 0], DATA[1, 0, 0]], (128, 128), gl.grid(9))
    stitcher = gl.stitch(tiles, None, passes=3)
    for offset in (0, 1, 5):
        with pytest.raises(ValueError, match="added 3 times"):
            stitcher.close()
        for batch in gl.Loader(tiles, 5, shuffle=True, device="cpu"):
            stitcher.add(batch, batch["image"] + offset)
    stitcher.close()
    np.testing.assert_allclose(stitcher.result["1"][0], DATA[1, 0, 0] + 2, atol=1e-5)
    with pytest.raises(ValueError, match="takes a mean"):
        run(tiles, None, torch.Tensor.long, passes=2)
