"""NIfTI as nibabel reads it, and PNG as Pillow does."""

import itertools

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import gpuload as gl
from gpuload.formats import nifti
from tests.stores import assert_reads

DATA = np.random.default_rng(0).integers(0, 999, (9, 7, 5)).astype("i2")
LPS = np.diag([-0.7, -0.8, 2.5, 1])


def save(path, data=DATA, affine=LPS, scaling=None, kind=nib.Nifti1Image):
    image = kind(data, affine, dtype=data.dtype)
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_every_orientation(tmp_path, suffix, order):
    for number, signs in enumerate(itertools.product([1, -1], repeat=3)):
        affine = np.eye(4)
        affine[:3] = np.column_stack(
            [np.diag(np.multiply(signs, [0.7, 0.8, 2.5]))[:, order], [5, 6, 7]]
        )
        data = np.stack([DATA, DATA + 1], -1) if number % 3 == 0 else DATA
        scaling = (0.5, -1024) if number % 2 else None
        kind = nib.Nifti2Image if number == 4 else nib.Nifti1Image
        path = save(tmp_path / f"{number}{suffix}", data, affine, scaling, kind)
        expected = nib.as_closest_canonical(nib.load(path))
        image = gl.images(path)[0]
        np.testing.assert_array_equal(np.asarray(image), expected.get_fdata())
        assert image.array.dtype == (np.float32 if scaling else np.int16)
        assert image.axes == tuple("xyzc"[: data.ndim])
        assert image.spacing == pytest.approx({"x": 700, "y": 800, "z": 2500})
        assert list(image.offset.values()) == pytest.approx(1000 * expected.affine[:3, 3], abs=0.01)


def test_plain_volumes_and_their_stacks_take_every_route(tmp_path, way):
    paths = {
        name: save(tmp_path / f"{name}.nii", DATA + i, np.eye(4)) for i, name in enumerate("ab")
    }
    assert_reads(paths["a"], DATA, **way)
    assert_reads(gl.images(paths)[0].array, np.stack([DATA, DATA + 1]), **way)


def test_a_zipped_volume_is_inflated_once_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuload.storage.files.SETTLING_NS", 0)
    calls, inflate = [], nifti._inflate
    monkeypatch.setattr(nifti, "_inflate", lambda *given: calls.append(1) or inflate(*given))
    source = gl.patches(gl.images(save(tmp_path / "a.nii.gz")), (2, 2, 2), gl.anywhere(40))
    for cache, expected in ((None, 1), (gl.Cache("1MB"), 1), (gl.Cache(100), 10)):
        calls.clear()
        list(gl.Loader(source, 4, cache=cache, head_start=False, device="cpu"))
        assert len(calls) == expected


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_a_cut_volume_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(gl.ReadError, match="damaged"):
        np.asarray(gl.images(path)[0])


def test_a_mask_in_another_orientation_lies_on_its_image(tmp_path):
    image = save(tmp_path / "image.nii.gz")
    nib.as_closest_canonical(nib.load(image)).to_filename(tmp_path / "mask.nii")
    sample = gl.patches({"a": image, "b": tmp_path / "mask.nii"}, (3, 4, 5), gl.anywhere(1))[0]
    assert sample["a"].equal(sample["b"])
    with pytest.raises(ValueError, match="save it with the other's affine"):
        gl.patches(
            {"a": image, "b": save(tmp_path / "bare.nii", affine=np.eye(4))}, (3, 4, 5), gl.grid()
        )


@pytest.mark.parametrize("second", [".nii.gz", ".nii"])
def test_modalities_in_separate_files_are_channels(tmp_path, second):
    for case in (1, 10, 2):
        save(tmp_path / f"case_{case}_0000.nii.gz", DATA + case)
        save(tmp_path / f"case_{case}_0001{second}", (DATA - case).astype("f4"))
        save(tmp_path / f"mask_{case}.nii.gz", np.full(DATA.shape, case, "u1"))
    files = {"t1": tmp_path / "case_*_0000.nii.gz", "t2": tmp_path / f"case_*_0001{second}"}
    fields = {"image": gl.images(files, channels=["t2", "t1"]), "mask": tmp_path / "mask_*"}
    batch = gl.Loader(gl.patches(fields, (5, 7, 9), gl.grid()), 3, device="cpu").peek()
    for image, mask in zip(batch["image"].numpy(), batch["mask"].numpy(), strict=True):
        stored = DATA[::-1, ::-1].T
        np.testing.assert_array_equal(image, [stored - mask[0], stored + mask[0]])
    with pytest.raises(ValueError, match="cannot be channels of one image"):
        gl.images(
            {
                "a": save(tmp_path / "a.nii"),
                "b": save(tmp_path / "b.nii", affine=2 * LPS - np.diag([0, 0, 0, 1])),
            }
        )


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_png(tmp_path, mode):
    picture = Image.fromarray(DATA[..., :3].astype("u1"))
    picture = (
        Image.fromarray(DATA[..., 0].astype("u2")) if mode == "I;16" else picture.convert(mode)
    )
    picture.save(tmp_path / "a.png")
    expected = np.array(picture.convert("RGB") if mode == "P" else picture)
    np.testing.assert_array_equal(np.asarray(gl.images(tmp_path / "a.png")[0]), expected)


def test_png_keeps_sixteen_bits_of_colour_and_refuses_a_cut_file(tmp_path):
    data = DATA[..., :3].astype("u2") * 60
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(data))
    assert_reads(path, data)
    Image.fromarray(data.astype("u1")).save(path)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(gl.ReadError, match="damaged"):
        np.asarray(gl.images(path)[0])
