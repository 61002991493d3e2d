"""Fields on different grids line up, against SimpleITK's `Resample` and nibabel's arrays."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import zarr

import gpuload as gl
from gpuload import transforms as T

LPS = nib.affines.from_matvec(np.diag([-1.0, -1, 2]), [90, 120, -40])


def noise(shape, high=1000, dtype="int16", seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def save(path, values, affine=LPS):
    nib.Nifti1Image(values, affine).to_filename(path)
    return path


def save_turned(path, values, sizes, start, rotation, rng):
    """`values` are (x, y, z) in RAS+. The file has a random one of the 48 orientations."""
    affine = nib.affines.from_matvec(rotation @ np.diag(sizes), rotation @ start)
    turn = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    turned = nib.Nifti1Image(values, affine).as_reoriented(turn)
    return save(path, np.asarray(turned.dataobj), turned.affine)


def save_ome(path, levels, scale, corner=(0, 0)):
    """Levels halve, and translations name the centres of voxels."""
    group = zarr.create_group(path)
    datasets = []
    for number, level in enumerate(levels):
        group.create_array(str(number), data=level, chunks=(64, 64))
        sizes = np.full(2, float(2**number)) * scale
        steps = {"scale": sizes.tolist(), "translation": (corner + sizes / 2).tolist()}
        moves = [{"type": kind, kind: values} for kind, values in steps.items()]
        datasets.append({"path": str(number), "coordinateTransformations": moves})
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path


def everything(source, transform=None, device="cpu"):
    batch = gl.Loader(source, len(source), transform, seed=0, device=device).peek()
    return {name: value.cpu().numpy() for name, value in batch.items()}


def by_simpleitk(path, lead, origin, size, spacing, interpolator):
    """The patch at `origin`, (z, y, x) in voxels of `spacing` from the lead's RAS+ corner."""
    lead = sitk.DICOMOrient(sitk.ReadImage(lead), "RAS")
    first = (origin[::-1] + 0.5) * spacing / lead.GetSpacing() - 0.5
    grid = sitk.Image(size[::-1], sitk.sitkFloat32)
    grid.SetOrigin(lead.TransformContinuousIndexToPhysicalPoint(first.tolist()))
    grid.SetSpacing(np.broadcast_to(spacing, 3).tolist())
    grid.SetDirection(lead.GetDirection())
    result = sitk.Resample(sitk.ReadImage(path), grid, interpolator=interpolator)
    return sitk.GetArrayFromImage(result)


def random_rotation(rng):
    return nib.eulerangles.euler2mat(*rng.uniform(-0.3, 0.3, 3) * rng.integers(2))


@pytest.mark.parametrize("seed", range(20))
def test_fields_of_any_orientation_origin_and_voxel_size_equal_simpleitk_s(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rotation, start = random_rotation(rng), rng.uniform(-300, 300, 3)
    fields = {}
    for name, dtype in {"image": "f4", "pet": "f4", "mask": "u1"}.items():
        own_start = start + rng.uniform(-6, 6, 3) * (name != "image")
        values = noise(rng.integers(9, 15, 3), 200, dtype, seed)
        sizes = rng.uniform(1.1, 3, 3)  # coarser than the patches, since SimpleITK does not smooth
        fields[name] = save_turned(
            tmp_path / f"{name}.nii", values, sizes, own_start, rotation, rng
        )
    size = (7, 8, 9)
    source = gl.patches(fields, size, gl.anywhere(6), spacing=1, unit="mm", masks="mask", pad=0)
    batch = everything(source)
    for name, path in fields.items():
        interpolator = sitk.sitkNearestNeighbor if name == "mask" else sitk.sitkLinear
        for patch, origin in zip(batch[name], batch["origin"], strict=True):
            expected = by_simpleitk(path, fields["image"], origin, size, 1.0, interpolator)
            np.testing.assert_allclose(patch[0], expected, atol=0.05)


@pytest.mark.parametrize("seed", range(8))
def test_whole_voxels_flips_and_axis_order_interpolate_nothing(tmp_path, seed, device):
    rng = np.random.default_rng(seed)
    rotation, start, sizes = random_rotation(rng), rng.uniform(50, 300, 3), rng.uniform(0.5, 3, 3)
    values = noise((20, 18, 16), seed=seed)
    ct = save_turned(tmp_path / "ct.nii", values[3:15, 2:16, 4:], sizes, start, rotation, rng)
    wider = save_turned(tmp_path / "b.nii", values, sizes, start - sizes * [3, 2, 4], rotation, rng)
    np.save(bare := tmp_path / "bare.npy", np.asarray(nib.load(ct).dataobj))
    fields = {"image": ct, "wider": wider, "bare": gl.images(bare, axes="xyz")}
    pad = [None, "reflect", -7, "edge"][seed % 4]
    at = gl.grid(border="shift" if pad is None else "pad")
    batch = everything(gl.patches(fields, (5, 6, 7), at, pad=pad), device=device)
    np.testing.assert_array_equal(batch["image"][0, 0], values[3:10, 2:8, 4:9].T)
    for name in ("wider", "bare"):
        np.testing.assert_array_equal(batch[name], batch["image"], strict=True)
    bare_first = everything(gl.patches(dict(reversed(fields.items())), (5, 6, 7), at, pad=pad))
    np.testing.assert_array_equal(bare_first["bare"], bare_first["wider"])


@pytest.mark.parametrize("spacing", [None, 0.5])
@pytest.mark.parametrize("seed", range(6))
def test_a_table_counts_the_file_s_own_voxels(tmp_path, seed, spacing):
    rng = np.random.default_rng(seed)
    paths = [
        save_turned(
            tmp_path / f"{n}.nii", noise((12, 13, 14), seed=n), [1] * 3, [9] * 3, np.eye(3), rng
        )
        for n in range(3)
    ]
    points = rng.integers(2, 8, (3, 3))
    table = {"image_index": [0, 1, 2], **dict(zip("xyz", points.T, strict=True))}
    options = {"spacing": spacing, "unit": "mm"}
    size = (4, 4, 4) if spacing else (2, 2, 2)
    centred = everything(gl.patches({"mask": paths}, (3, 3, 3), gl.centers(table), **options))
    cornered = everything(gl.patches({"mask": paths}, size, gl.corners(table), **options))
    for row, (x, y, z) in enumerate(points):
        stored = np.asarray(nib.load(paths[row]).dataobj)
        assert centred["mask"][row, 0, 1, 1, 1] == stored[x, y, z]
        assert set(cornered["mask"][row].flat) == set(stored[x : x + 2, y : y + 2, z : z + 2].flat)
    if spacing:
        np.testing.assert_array_equal(cornered["stored_origin"], points[:, ::-1])


def test_a_foreground_mask_follows_its_own_map(tmp_path):
    scan = np.zeros((24, 20, 16), "int16")
    scan[4:8, 12:16, 2:4] = 1
    path = save(tmp_path / "scan.nii", scan)
    nib.load(path).slicer[2:10, 10:18, 1:6].to_filename(tmp_path / "cut.nii")
    np.save(tmp_path / "coarse.npy", scan[::2, ::2, ::2])
    for mask in (tmp_path / "cut.nii", gl.images(tmp_path / "coarse.npy", axes="xyz")):
        tiles = everything(gl.patches(path, (2, 2, 2), gl.grid(mask=mask)))["image"]
        assert tiles.shape == (4, 1, 2, 2, 2)
        assert tiles.all()


@pytest.mark.parametrize("pad", [None, "reflect", -1])
def test_a_mask_is_0_where_it_has_no_voxels_and_padded_like_its_image(tmp_path, pad):
    scan = np.zeros((14, 14, 14), "int16")
    scan[:4, 6:10, 7:11] = noise((4, 4, 4), 9) + 1
    nib.load(save(tmp_path / "a.nii", scan)).slicer[:4, 6:10, 7:11].to_filename(tmp_path / "b.nii")
    fields = {"image": tmp_path / "a.nii", "mask": tmp_path / "b.nii"}
    at = gl.grid(border="shift" if pad is None else "pad")
    batch = everything(gl.patches(fields, (9, 9, 9), at, pad=pad))
    np.testing.assert_array_equal(batch["mask"], batch["image"])


@pytest.mark.parametrize("spacing", [None, 1])
@pytest.mark.parametrize("pad", [-1, "reflect", "edge"])
def test_planes_beyond_a_shorter_field_are_padding(tmp_path, pad, spacing):
    ct = save(tmp_path / "ct.nii", noise((8, 8, 12)))
    nib.load(ct).slicer[:, :, 3:8].to_filename(pet := tmp_path / "pet.nii")
    fields, options = {"ct": ct, "pet": pet, "mask": pet}, {"spacing": spacing, "unit": "mm"}
    batch = everything(gl.patches(fields, (8, 8), gl.grid(), pad=pad, masks="mask", **options))
    planes, margins = batch["ct"][3:8], [(3, 4), (0, 0), (0, 0), (0, 0)]
    how = {"mode": pad} if isinstance(pad, str) else {"constant_values": pad}
    np.testing.assert_array_equal(batch["pet"], np.pad(planes, margins, **how))
    np.testing.assert_array_equal(batch["mask"], np.pad(planes, margins))


def test_sources_with_and_without_a_spacing_share_batches(tmp_path):
    path = save_ome(tmp_path / "a.zarr", [noise((8, 12), dtype="f4")], 2)
    plain, spaced = (gl.patches(path, (4, 4), gl.grid(), spacing=each) for each in (None, 2))
    batch = everything(gl.concat([plain, spaced]))
    np.testing.assert_array_equal(batch["image"][:6], batch["image"][6:])
    assert "stored_origin" not in batch
    assert "stored_origin" in everything(gl.concat([spaced, spaced]))


def test_maps_are_compared_across_the_whole_image(tmp_path):
    def field(name, radians=0.2, sizes=(0.5, 0.5, 0.5)):
        matrix = nib.eulerangles.euler2mat(x=radians) @ np.diag(sizes)
        affine = nib.affines.from_matvec(matrix, (-100, -150, -600))
        return save(tmp_path / f"{name}.nii", noise((4, 64, 64)), affine)

    def read(other, **options):
        return gl.patches({"image": field("a"), "mask": other}, (9, 9, 4), gl.grid(), **options)

    batch = everything(read(field("rounded", 0.201, (0.5, 0.5001, 0.5))))
    np.testing.assert_array_equal(batch["mask"], batch["image"])
    for options in ({}, {"spacing": 0.4, "unit": "mm"}):
        with pytest.raises(ValueError, match="is rotated against"):
            read(field("rotated", 0.23), **options)
    with pytest.raises(ValueError, match="Pass spacing="):
        read(field("drifting", sizes=(0.5, 0.5, 0.51)))


def test_a_negative_scale_is_a_flip(tmp_path):
    values = noise((20, 30))
    upright = save_ome(tmp_path / "a.zarr", [values], 2, (10, 10))
    flipped = save_ome(tmp_path / "b.zarr", [values[::-1]], [-2, 2], (50, 10))
    for spacing in (None, 3):
        fields = {"image": upright, "other": flipped}
        batch = everything(gl.patches(fields, (7, 7), gl.grid(), spacing=spacing, masks=[]))
        np.testing.assert_allclose(batch["other"], batch["image"], atol=1e-3)


def test_a_finer_cutout_is_read_at_its_best_level(tmp_path):
    image = save_ome(tmp_path / "raw.zarr", [noise((128, 128))], 2)
    levels = [np.full((64 >> n, 64 >> n), n + 1, "u1") for n in range(2)]
    label = save_ome(tmp_path / "cut.zarr", levels, 1, (64, 128))
    batch = everything(
        gl.patches({"image": image, "mask": label}, (128, 128), gl.grid(), spacing=2)
    )
    expected = np.zeros((128, 128))
    expected[32:64, 64:96] = 2
    np.testing.assert_array_equal(batch["mask"][0, 0], expected)
    with pytest.raises(ValueError, match="covers only a part"):
        gl.patches({"image": image, "b": label}, (8, 8), gl.grid(), spacing=2, masks=[])


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Each voxel holds the x of its own centre, in micrometres."""
    levels = [(np.indices((512 >> n,) * 2, "f4")[1] + 0.5) * 0.499 * 2**n for n in range(3)]
    return save_ome(tmp_path_factory.mktemp("slide") / "a.zarr", levels, 0.499)


def concentric(slide, size):
    at = gl.corners({"y": range(200, 208), "x": range(230, 238)})
    fields, spacing = {"detail": slide, "context": slide}, {"detail": 0.5, "context": 2.0}
    return gl.patches(fields, size, at, spacing=spacing, pad=0)


def test_detail_and_context_are_concentric(slide, device):
    batch = everything(concentric(slide, (16, 16)), device=device)
    centres = (np.arange(230, 238) + 8) * 0.499
    for name, step in {"detail": 0.499, "context": 1.996}.items():
        expected = centres[:, None] + (np.arange(16) - 7.5) * step
        np.testing.assert_allclose(batch[name][:, 0, 0], expected, atol=1e-3)
    np.testing.assert_array_equal(batch["context_relative_spacing"], np.full((8, 2), 4))
    with pytest.raises(ValueError, match=r"'b' covers more than 'a'.*pad="):
        gl.patches({"a": slide, "b": slide}, (8, 8), gl.grid(), spacing={"a": 1, "b": 2})


@pytest.mark.parametrize(
    "how", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)]
)
def test_a_warp_moves_detail_and_context_alike_in_the_world(slide, how):
    steps = T.random_affine(180, translate=6), T.random_flip(), T.random_crop(40)
    warp = T.compose(*steps, images=["detail", "context"])
    batch = everything(concentric(slide, (48, 48)), how(warp))
    detail, context = (batch[name][:, 0, 19:21, 19:21] for name in ("detail", "context"))
    np.testing.assert_allclose(detail.mean((1, 2)), context.mean((1, 2)), atol=0.01)
    np.testing.assert_allclose(4 * np.diff(detail), np.diff(context), atol=0.01)


def test_detail_and_context_still_move_alike_after_a_projection(tmp_path):
    ramp = np.indices((64, 64, 2), "f4")[1]
    path = save(tmp_path / "a.nii", ramp, np.eye(4))
    spacing = {"detail": (1, 1), "context": (2, 2)}
    at = gl.corners({"x": [28] * 4, "y": [28] * 4, "z": [0] * 4})
    source = gl.patches(
        dict.fromkeys(spacing, path), (2, 8, 8), at, spacing=spacing, unit="mm", pad=0
    )
    steps = T.project_z("max", keepdim=False), T.random_crop(4)
    batch = everything(source, T.compose(*steps, images=list(spacing)))
    detail, context = (batch[name].mean((1, 2, 3)) for name in spacing)
    np.testing.assert_allclose(detail, context, atol=0.01)


def central_target(tmp_path, read_size):
    np.save(path := tmp_path / "a.npy", noise((20, 40, 40), dtype="f4") + 1)
    at = gl.corners({"z": [8] * 8, "y": range(12, 20), "x": range(12, 20)})
    fields = dict.fromkeys(["image", "mask"], gl.images(path, axes="zyx"))
    return gl.patches(fields, (2, 8, 8), at, read_size={"image": read_size}, pad=0)


def test_an_odd_margin_is_refused_along_the_axes_that_move(tmp_path):
    flip = T.compose(T.random_flip(axes=(-2, -1)), images="image", masks="mask")
    batch = everything(central_target(tmp_path, (5, 16, 16)), flip)
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., 1:3, 4:12, 4:12])
    with pytest.raises(ValueError, match="differ by an even number"):
        everything(central_target(tmp_path, (2, 16, 17)), flip)


def test_a_crop_invents_no_labels_beyond_a_central_target(tmp_path):
    source = central_target(tmp_path, (2, 16, 16))
    batch = everything(source, T.compose(T.random_crop((8, 8)), images="image", masks="mask"))
    centres = batch["image"][..., 2:6, 2:6]
    assert 0 < np.count_nonzero(batch["mask"]) < centres.size
    np.testing.assert_array_equal(batch["mask"], np.where(batch["mask"], centres, 0))


def test_a_function_cannot_move_detail_and_context_alike(slide):
    def shifted(**options):
        step = T.apply(lambda image: image.roll(2, -1), moves=True, **options)
        return everything(concentric(slide, (8, 8)), T.compose(step, images=["detail", "context"]))

    with pytest.raises(ValueError, match=r"different extents.*T\.warp"):
        shifted()
    plain = everything(concentric(slide, (8, 8)))["detail"]
    np.testing.assert_array_equal(shifted(on="detail")["detail"], np.roll(plain, 2, -1))


def test_a_level_within_two_percent_is_delivered_as_stored(tmp_path):
    levels = [noise((101 >> n, 101 >> n), 256, "u1", n) for n in range(2)]
    path = save_ome(tmp_path / "a.zarr", levels, 0.2527)
    batch = everything(gl.patches(path, (25, 25), gl.grid(), spacing=0.5))
    assert batch["image"].dtype == np.float32
    np.testing.assert_array_equal(batch["image"][3, 0], levels[1][25:, 25:])
    np.testing.assert_array_equal(batch["stored_origin"], 2 * batch["origin"])


@pytest.mark.parametrize("seed", range(8))
def test_reading_stitching_and_reading_back_returns_every_voxel(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("gpuload.tools.stitch.blender._CHUNK_VOXELS", 64)
    rng = np.random.default_rng(seed)
    place = rng.uniform(0.5, 3, 3), rng.uniform(50, 300, 3), random_rotation(rng)
    scan = save_turned(tmp_path / "scan.nii", noise((9, 10, 11)), *place, rng)
    tiles = gl.patches(scan, (4, 5, 6)[seed % 2 :], gl.grid(1, border="pad"), pad=0)
    for path, options in [(None, {}), ("array.zarr", {}), ("ome.zarr", {"ome": True})]:
        with gl.stitch(tiles, path and tmp_path / path, **options) as stitcher:
            for batch in gl.Loader(tiles, 16, device="cpu"):
                stitcher.add(batch, batch["image"])
        if path is None:
            np.testing.assert_array_equal(stitcher.result.squeeze().T, nib.load(scan).dataobj)
            continue
        both = gl.patches({"image": scan, "result": tmp_path / path}, (3, 3, 3), gl.grid())
        batch = everything(both)
        np.testing.assert_array_equal(batch["result"], batch["image"])


def test_a_field_that_was_resized_alone_no_longer_follows(slide):
    source, both = concentric(slide, (16, 16)), ["detail", "context"]
    for steps in ([T.resize(8)], [T.center_crop(8, on="context")]):
        assert everything(source, T.compose(*steps, T.random_gain(), T.random_flip(), images=both))
    with pytest.raises(ValueError, match="does not say how 'context' lies on 'detail'"):
        everything(source, T.compose(T.resize(8, on="context"), T.random_flip(), images=both))
