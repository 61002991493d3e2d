"""Patches at a physical spacing, against SciPy; and `read_size`."""

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import gpuload as gl
from gpuload import transforms as T
from gpuload.reading.reader import Reader
from gpuload.tools.info import info
from tests.conftest import CORPUS

RNG = np.random.default_rng(0)
NOISE = RNG.integers(0, 1000, (3, 60, 72)).astype("u2")
LABELS = RNG.integers(0, 4, (60, 72)).astype("u2") * 1000
SIZES = [(0.25, 0.25), (0.5, 0.4), (1.3, 0.5)]


def cohort():
    table = {"y": [y for y, _ in SIZES], "x": [x for _, x in SIZES]}
    table = {f"size_{axis}": sizes for axis, sizes in table.items()}
    images = gl.images(list(NOISE), table=table, spacing={"y": "size_y", "x": "size_x"})
    return {"image": images, "mask": gl.images([LABELS] * 3)}


def resampled(data, sizes, wanted, positions, order):
    """`positions` are in the output's voxels."""
    ratios = np.divide(wanted, sizes)
    if order:
        data = ndimage.gaussian_filter(
            data.astype(float), ((ratios - 1) / 2).clip(0), mode="nearest"
        )
    at = (positions + 0.5) * ratios[:, None, None] - 0.5 + (0 if order else 1e-4)
    return ndimage.map_coordinates(data, at, order=order, mode="nearest")


def write_slide(path, size, levels=3):
    """Its values are positions in micrometres, so any level gives the same."""
    with tifffile.TiffWriter(path, ome=True) as writer:
        for level in range(levels):
            step = size * 2**level
            data = (np.indices([round(128 / step)] * 2, "f4") + 0.5) * step
            notes = {"axes": "CYX", "PhysicalSizeX": size, "PhysicalSizeY": size}
            options = {"subfiletype": 1} if level else {"subifds": levels - 1, "metadata": notes}
            writer.write(data, tile=(32, 32), photometric="minisblack", **options)


def test_values_are_scipy_s(device):
    source = gl.patches(cohort(), (16, 16), gl.grid(border="pad"), spacing=0.5, pad=7)
    assert len(source) == 2 * 3 + 4 * 4 + 10 * 5
    for batch in gl.Loader(source, 12, shuffle=True, device=device):
        assert (batch["image"].dtype, batch["mask"].dtype) == (torch.float32, torch.uint16)
        for row, number in enumerate(batch["image_index"].tolist()):
            at = np.indices((16, 16)) + batch["origin"][row].cpu().numpy()[:, None, None]
            lengths = np.round(np.multiply(LABELS.shape, SIZES[number]) / 0.5)
            inside = (at < lengths[:, None, None]).all(axis=0)
            for name, data, order in (("image", NOISE[number], 1), ("mask", LABELS, 0)):
                expected = np.where(inside, resampled(data, SIZES[number], 0.5, at, order), 7)
                np.testing.assert_allclose(batch[name][row, 0].cpu(), expected, atol=0.01)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("spacing", [0.3, 0.501, 1.7])
def test_the_c_core_resamples_planes_as_torch_does(tmp_path, monkeypatch, dtype, spacing):
    data = np.random.default_rng(0).integers(-30000, 30000, (2, 3, 41, 53)).astype(dtype)
    if dtype == "f4":
        data[..., 20, 20] = np.nan
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2.0, "axes": "CZYX"}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", data, metadata=sizes, photometric="minisblack")
    at = gl.grid(border="pad")
    source = gl.patches(path, (2, 7, 10), at, spacing=(2.0, spacing, spacing), pad="reflect")
    numbers, keys = np.arange(len(source)), gl.random.keys(len(source), 0)
    with monkeypatch.context() as patch:
        patch.delattr("gpuload.sources.core.resample._resample")
        ours = source.gather(numbers, keys)["image"]
    monkeypatch.setattr("gpuload.reading.host.planes.can_resample", lambda *_: False)
    np.testing.assert_allclose(ours, source.gather(numbers, keys)["image"], atol=0.02)


def test_each_slide_is_read_at_its_best_level_in_one_plan(tmp_path, monkeypatch):
    for name, size in {"20x": 0.5, "40x": 0.25}.items():
        write_slide(tmp_path / f"{name}.tif", size)
    source = gl.patches(tmp_path / "*.tif", (8, 8), gl.anywhere(16), spacing=1200, unit="nm")
    reads, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda s, a, *r: reads.append(a) or read(s, a, *r))
    batch = source.gather(np.arange(16), gl.random.keys(16, 0))
    assert [[array.shape for array in arrays] for arrays in reads] == [[(2, 128, 128)] * 2]
    expected = (batch["origin"][..., None, None].numpy() + np.indices((8, 8)) + 0.5) * 1.2
    np.testing.assert_allclose(batch["image"], expected.clip(max=127.5), atol=1e-3)
    assert info(tmp_path / "40x.tif", level=1)["spacing_um"] == {"y": 0.5, "x": 0.5}


def test_a_table_s_coordinates_are_stored_voxels(tmp_path):
    write_slide(tmp_path / "a.tif", 0.25)
    at = gl.centers({"y": [201], "x": [322]})
    sample = gl.patches(tmp_path / "a.tif", (9, 9), at, spacing=1)[0]
    assert sample["image"][:, 4, 4].tolist() == [50.5, 80.5]


def test_unknown_sizes_and_doubtful_masks_are_not_guessed():
    assert gl.images(LABELS)[0].spacing == gl.images(LABELS)[0].offset == {}
    with pytest.raises(ValueError, match=r"voxel size .* unknown"):
        gl.patches(LABELS, (4, 4), gl.grid(), spacing=1)
    image, mask = cohort().values()
    floats = gl.images([LABELS.astype("f4")] * 3)
    for name, fields in [
        ("nuclei", {"image": image, "nuclei": mask}),
        ("gt", {"ct": image, "gt": floats}),
        ("nuclei", {"nuclei": mask, "image": image}),
        ("label_free", {"label_free": image}),
    ]:
        with pytest.raises(ValueError, match=rf"masks=\['{name}'\]. If not, pass masks=\[\]"):
            gl.patches(fields, (4, 4), gl.grid(), spacing=1)
    told = gl.patches({"image": image, "gt": floats}, (9, 9), gl.grid(), spacing=1, masks="gt")
    assert set(told[0]["gt"].unique().tolist()) == {0, 1000, 2000, 3000}
    twice = gl.patches({"noisy": image, "clean": image}, (4, 4), gl.grid(), spacing=1)[0]
    assert twice["noisy"].equal(twice["clean"])


def test_a_spacing_needs_its_unit_unless_the_file_is_in_micrometres(tmp_path):
    nibabel.Nifti1Image(NOISE, np.eye(4)).to_filename(scan := tmp_path / "scan.nii")
    with pytest.raises(ValueError, match="voxel size in mm, so spacing= needs unit="):
        gl.patches(scan, (1, 1, 1), gl.grid(), spacing=3)
    assert len(gl.patches(scan, (1, 1, 1), gl.grid(), spacing=3, unit="mm")) == NOISE.size // 27
    with pytest.raises(ValueError, match="needs unit="):
        gl.images(scan, spacing={"z": 2.5})
    told = gl.images(LABELS, spacing={"y": 2, "x": 2}, unit="mm")
    assert told[0].spacing == {"y": 2000, "x": 2000}
    with pytest.raises(ValueError, match="needs unit="):
        gl.patches(told, (4, 4), gl.grid(), spacing=1)


def test_a_coarser_mask_with_a_voxel_size_follows():
    image = gl.images(LABELS.repeat(2, 0).repeat(2, 1), spacing={"y": 1, "x": 1})
    fields = {"label": image, "mask": gl.images(LABELS, spacing={"y": 2, "x": 2})}
    sample = gl.patches(fields, (20, 20), gl.anywhere(1), spacing=0.7)[0]
    assert sample["label"].equal(sample["mask"])


def test_a_loader_gives_what_its_transform_makes_of_the_plain_batch(device):
    source = gl.patches(cohort(), (12, 12), gl.anywhere(12), spacing=0.5, read_size=(20, 20), pad=7)
    warp = T.compose(T.random_affine(degrees=180), T.center_crop(12), masks="mask")
    warped = gl.Loader(source, 12, warp, device=device, seed=0).peek()
    plain, keys = gl.Loader(source, 12, lambda *given: given, device=device, seed=0).peek()
    for name, expected in warp(plain, keys).items():
        np.testing.assert_array_equal(warped[name].cpu(), expected.cpu())


def test_a_state_for_another_spacing_is_refused():
    first, second = (
        gl.Loader(gl.patches(cohort(), (8, 8), gl.anywhere(4), spacing=s), 2) for s in (1, 0.5)
    )
    with pytest.raises(ValueError, match="spacing"):
        second.load_state_dict(first.state_dict())


@pytest.mark.corpus
def test_real_files_know_their_voxel_size():
    if not (path := CORPUS / "cmu-slide/cmu_small_region.svs").exists():
        pytest.skip("the corpus is absent")
    assert gl.images(path)[0].spacing == {"y": 0.499, "x": 0.499}
    stack = gl.images(CORPUS / "idr0062/6001240_labels_v0.5.zarr")[0]
    assert stack.spacing == pytest.approx({"z": 0.5002, "y": 1.4416, "x": 1.4416}, abs=1e-4)


def test_read_size_keeps_the_foreground_and_reaches_the_border():
    mask = np.zeros((60, 72), "u1")
    mask[1, 70] = mask[30, 30] = 1
    fields = {"image": NOISE[0], "mask": gl.images(mask, dtype="int64")}
    options = {"read_size": (31, 32), "pad": {"image": "reflect", "mask": -1}}
    source = gl.patches(fields, (16, 16), gl.foreground("mask", 40, share=1), **options)
    batch = gl.Loader(source, 40, device="cpu").peek()
    assert (T.center_crop(16)(batch["mask"]).flatten(1).amax(1) == 1).all()
    for (y, x), image, labels in zip(batch["origin"], batch["image"], batch["mask"], strict=True):
        window = np.s_[y : y + 31, x : x + 32]
        np.testing.assert_array_equal(
            image[0], np.pad(NOISE[0], [(7, 8), (8, 8)], "reflect")[window]
        )
        expected = np.pad(mask.astype(int), [(7, 8), (8, 8)], constant_values=-1)
        np.testing.assert_array_equal(labels[0], expected[window])
    with pytest.raises(ValueError, match="pass pad="):
        gl.patches(NOISE[0], (16, 16), gl.grid(), read_size=(32, 32))


def test_read_size_by_field():
    volume = gl.images(RNG.random((9, 8, 8)), axes="zyx")
    fields = {"input": volume, "target": volume}
    sample = gl.patches(fields, (5, 8, 8), gl.anywhere(1), read_size={"target": {"z": 1}})[0]
    assert sample["target"].equal(sample["input"][:, 2:3])


@pytest.mark.parametrize("outer", [(64, 64), (50, 44)])
def test_a_warp_keeps_a_central_target_on_its_image(outer):
    volume = gl.images(np.indices((99, 99), "f4"), axes="cyx")
    at = gl.corners({"y": [30] * 6, "x": [35] * 6})
    fields = {"image": volume, "target": volume}
    source = gl.patches(fields, (32, 32), at, read_size={"image": outer}, pad=0)
    steps = T.random_affine(30, translate=4, scale=(1, 1.2)), T.random_elastic(), T.random_flip()
    warp = T.compose(*steps, images=["image", "target"])
    batch = gl.Loader(source, 6, warp, device="cpu", seed=0).peek()
    middle = [T.center_crop(12)(batch[name]) for name in fields]
    np.testing.assert_allclose(*middle, atol=1e-3)
    assert middle[0].std(0).min() > 0.1
