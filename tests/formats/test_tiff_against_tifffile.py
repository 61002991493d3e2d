"""TIFF files read as tifffile reads them, with their series and pixel sizes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuload as gl
from gpuload.formats import tiff_layout
from gpuload.formats.codecs import decoders
from gpuload.formats.codecs.layout import Codec
from tests.stores import assert_reads

PLANES = np.random.default_rng(0).integers(0, 60000, (2, 32, 32)).astype("u2")
GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize("seed", range(40))
def test_random_files(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    axes = pick("YX", "ZYX", "CYX", "TZCYX", "YXS", "ZYXS")
    shape = [{"S": 3, "Y": rng.integers(17, 50), "X": rng.integers(17, 50)}.get(a, 2) for a in axes]
    kind = pick("shaped", "ome", "imagej")
    dtype = pick("u1", "u2", "f4") if kind == "imagej" else pick("u1", "i2", "u4", "f4", "f8")
    data = rng.integers(0, 120, shape).astype("u1" if "S" in axes else dtype)
    size = pick(0.25, 0.65, 2.0)
    notes = {"ome": {"PhysicalSizeX": size, "PhysicalSizeY": size}, "imagej": {"unit": "um"}}
    compression = pick(None, "zlib", "zstd", "lzw")
    tifffile.imwrite(
        path := tmp_path / "a.tif",
        data,
        byteorder=pick("<", ">"),
        ome=kind == "ome",
        imagej=kind == "imagej",
        photometric="rgb" if "S" in axes else "minisblack",
        compression=compression,
        predictor=bool(compression) and pick(True, False),
        tile=pick(None, (16, 16), (32, 16)),
        rowsperstrip=pick(None, 8),
        resolution=(1 / size, 1 / size),
        metadata={"axes": axes} | notes.get(kind, {}),
    )
    array = assert_reads(path, tifffile.imread(path))
    assert "".join(array.axes) == axes.lower().replace("s", "c")
    assert array.space.scale.get("x") == (None if kind == "shaped" else pytest.approx(size))


def ome_xml(own, images, name="n"):
    """`images` lists, for each image, the file of each of its planes."""
    described = "".join(
        f'<Image ID="Image:{i}" Name="{name}"><Pixels ID="Pixels:{i}" DimensionOrder="XYZCT" '
        f'Type="uint16" SizeX="32" SizeY="32" SizeZ="{len(files)}" SizeC="1" SizeT="1">'
        f'<Channel ID="Channel:{i}:0" SamplesPerPixel="1"/>'
        + "".join(
            f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
            f'<UUID FileName="{file}.ome.tif">urn:uuid:{file}</UUID></TiffData>'
            for z, file in enumerate(files)
        )
        + "</Pixels></Image>"
        for i, files in enumerate(images)
    )
    schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    return f'<?xml version="1.0"?><OME xmlns="{schema}" UUID="urn:uuid:{own}">{described}</OME>'


def write_part(folder, own, images, name="n", **options):
    xml = ome_xml(own, images, name)
    plane = PLANES["ab".index(own)]
    tifffile.imwrite(folder / f"{own}.ome.tif", plane, description=xml, metadata=None, **options)


@pytest.mark.parametrize(
    "second", [{"byteorder": ">"}, {"predictor": True}, {"compression": "lzw"}, {"tile": (16, 16)}]
)
def test_files_of_one_image_that_differ_in_encoding(tmp_path, second):
    write_part(tmp_path, "a", ["ab"], compression="zlib")
    write_part(tmp_path, "b", ["ab"], **{"compression": "zlib"} | second)
    for name in "ab":
        assert_reads(tmp_path / f"{name}.ome.tif", PLANES)


def test_a_rewritten_neighbour_is_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuload.storage.files.SETTLING_NS", 0)
    for name in "ab":
        write_part(tmp_path, name, ["ab"])
    array = assert_reads(tmp_path / "a.ome.tif", PLANES)
    write_part(tmp_path, "b", ["ab"], "a longer name moves the pixels")
    np.testing.assert_array_equal(gl.read(array, [[0, 0, 0]], PLANES.shape)[0], PLANES)


def test_each_file_of_an_acquisition_gives_its_own_position(tmp_path):
    for name in "ab":
        write_part(tmp_path, name, ["a", "b"])
    for image, plane in zip(gl.images(tmp_path / "*.ome.tif"), PLANES, strict=True):
        np.testing.assert_array_equal(gl.read(image.array, [[0, 0]], (32, 32))[0], plane)
    assert_reads(tmp_path / "b.ome.tif", PLANES[0], "0/0")


def test_further_series_are_not_dropped_silently(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(PLANES[0])
        writer.write(PLANES[0, :8, :8], metadata={"Name": "thumbnail"})
        writer.write(PLANES[1])
    np.testing.assert_array_equal(gl.images(path, level="2/0")[0], PLANES[1])
    np.testing.assert_array_equal(list(gl.images([f"{path}/0/0", f"{path}/2/0"])), PLANES[:2])
    with pytest.raises(ValueError, match=r"series \[0, 2\].*level="):
        gl.images(path)


@pytest.mark.parametrize(
    "description",
    ['{"shape": [5, 32, 32]}', "ImageJ=1.53t\nimages=5\nslices=5\n", "<?xml ?><OME>a & b</OME>"],
)
@pytest.mark.filterwarnings("ignore:the description of")
def test_a_stale_description(tmp_path, description):
    Image.fromarray(PLANES[0]).save(tmp_path / "a.tif", description=description)
    assert_reads(tmp_path / "a.tif", PLANES[0])


def test_a_cut_stack_is_no_stale_description(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(gl.ReadError, match="damaged"):
        gl.open_array(path)


def test_a_tag_of_unknown_type_is_skipped_unless_it_is_needed(tmp_path):
    def spoil(code):
        path = tmp_path / f"{code}.tif"
        extra = [(65000, "H", 1, 5, True)]
        tifffile.imwrite(path, PLANES[0], compression="zlib", predictor=True, extratags=extra)
        with tifffile.TiffFile(path) as file:
            at = file.pages[0].tags[code].offset + 2
        path.write_bytes(path.read_bytes()[:at] + b"\x63" + path.read_bytes()[at + 1 :])
        return path

    assert_reads(spoil(65000), PLANES[0])
    with pytest.raises(gl.ReadError, match="TiffTag 317"):
        gl.open_array(spoil(317))


def test_tiles_deeper_than_the_image(tmp_path):
    options = GREY | {"tile": (2, 16, 16), "volumetric": True, "metadata": None}
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[:1], **options)
    assert_reads(path, tifffile.imread(path))


def test_tifffile_takes_over_where_a_tile_decodes_differently(tmp_path, monkeypatch):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[0], tile=(16, 16), compression="zlib")
    monkeypatch.setattr(tiff_layout, "_AGREED", set())
    monkeypatch.setitem(decoders.STREAM_DECODERS, Codec.ZLIB, lambda _, target: bytes(len(target)))
    assert assert_reads(path, PLANES[0]).layout is None


def test_tiles_that_were_not_scanned_are_no_tissue(tmp_path):
    tiles = [np.full((16, 16, 3), value, "u1") for value in (100, 250)]
    options = {"shape": (32, 32, 3), "dtype": "u1", "tile": (16, 16), "photometric": "rgb"}
    tifffile.imwrite(path := tmp_path / "a.tif", iter([tiles[1], tiles[0], None, None]), **options)
    at = gl.grid(mask="image", test=lambda rgb: rgb.mean(axis=0) < 220)
    source = gl.patches(gl.images(path), (16, 16), at)
    assert [source[i]["origin"].tolist() for i in range(len(source))] == [[0, 16]]
