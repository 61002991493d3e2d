"""The colours, pixel sizes and places of slides, as OpenSlide gives them."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import gpuload as gl

PICTURE = np.random.default_rng(0).integers(0, 256, (128, 192, 3), "uint8")
TILED = {"tile": (64, 64), "metadata": None, "photometric": "rgb"}


def region(slide, y, x, size):
    return np.asarray(slide.read_region((x, y), 0, size[::-1]).convert("RGB"))


def aperio(path):
    text = "Aperio Image Library v1\n192x128|MPP = 0.499"
    tifffile.imwrite(path, PICTURE, description=text, compression="zlib", **TILED)


def generic(path):
    tifffile.imwrite(path, PICTURE, resolution=(50_800, 101_600), resolutionunit="inch", **TILED)


def philips(path):
    def attribute(name, inner, kind="IString"):
        return f'<Attribute Name="{name}" PMSVR="{kind}">{inner}</Attribute>'

    def objects(name, kind, *items):
        inner = "".join(f'<DataObject ObjectType="{kind}">{item}</DataObject>' for item in items)
        return attribute(name, f"<Array>{inner}</Array>", "IDataObjectArray")

    def spacing(factor):
        numbers = f'"{0.00025 * factor}" "{0.00026 * factor}"'
        return attribute("DICOM_PIXEL_SPACING", numbers, "IDoubleArray")

    sequence = "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"
    levels = objects(sequence, "PixelDataRepresentation", spacing(1), spacing(2))
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1) + levels
    scans = objects("PIM_DP_SCANNED_IMAGES", "DPScannedImage", scan)
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{scans}</DataObject>'
    with tifffile.TiffWriter(path) as file:
        file.write(PICTURE, description=xml, software="Philips DP v1.0", **TILED)
        file.write(PICTURE[::2, ::2], subfiletype=1, **TILED)


def ventana(path, overlap=0):
    joints = [("RIGHT", 1, 2, overlap), ("RIGHT", 4, 3, overlap), ("UP", 1, 4, 0), ("UP", 2, 3, 0)]
    joint = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="100" Direction="{direction}" Tile1="{first}" '
        f'Tile2="{second}" OverlapX="{x}" OverlapY="0"/>'
        for direction, first, second, x in joints
    )
    scanner = '<iScan Magnification="40" ScanRes="0.25"/>'
    layout = (
        f"<EncodeInfo><SlideInfo>{scanner}</SlideInfo><SlideStitchInfo>"
        '<ImageInfo AOIScanned="1" NumRows="2" NumCols="2" Width="64" Height="64" Pos-X="0" '
        f'Pos-Y="0">{joint}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    with tifffile.TiffWriter(path) as file:
        for text, xmp in (("Label Image", scanner), ("level=0 mag=40 quality=95", layout)):
            tags = [(700, "B", len(xmp), xmp.encode(), True)]
            file.write(PICTURE[:, :128], description=text, extratags=tags, **TILED)


@pytest.mark.parametrize("write", [aperio, generic, philips, ventana])
def test_pixel_sizes_and_colours(tmp_path, write):
    write(path := tmp_path / "slide.tif")
    slide, image = openslide.OpenSlide(path), gl.images(path)[0]
    expected = {axis: float(slide.properties[f"openslide.mpp-{axis}"]) for axis in "yx"}
    assert image.spacing == pytest.approx(expected)
    np.testing.assert_array_equal(image, region(slide, 0, 0, slide.dimensions[::-1]))
    assert gl.patches(path, (8, 8), gl.grid(), spacing=0.5)[0]["image"].shape == (3, 8, 8)


def test_ventana_tiles_that_overlap_are_refused(tmp_path):
    ventana(path := tmp_path / "slide.bif", overlap=16)
    assert openslide.OpenSlide(path).dimensions == (112, 128)
    with pytest.raises(ValueError, match="tiles that overlap"):
        gl.images(path)


@pytest.mark.parametrize("compression", [33003, 33005])
def test_aperio_jpeg_2000(tmp_path, compression):
    picture = Image.fromarray(PICTURE[:64, :64])
    stored = np.array(picture.convert("YCbCr" if compression == 33003 else "RGB"))
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=False)
    options = {"shape": stored.shape, "dtype": "uint8", "description": "Aperio Image", **TILED}
    path = tmp_path / "slide.svs"
    tifffile.imwrite(path, iter([bytes(tile)]), compression=compression, **options)
    expected = region(openslide.OpenSlide(path), 0, 0, (64, 64))
    np.testing.assert_allclose(np.asarray(gl.images(path)[0], int), expected, atol=1)


def test_jpeg_2000_with_its_own_colour_transform_is_not_converted_again(tmp_path):
    options = {"compression": 33003, "compressionargs": {"reversible": True, "mct": True}}
    tifffile.imwrite(path := tmp_path / "slide.svs", PICTURE, **options, **TILED)
    np.testing.assert_array_equal(gl.images(path)[0], PICTURE)


def assert_patches_lie_at_stored_origin(path):
    slide = openslide.OpenSlide(path)
    source = gl.patches(path, (24, 32), gl.anywhere(16), spacing=0.5)
    batch = gl.Loader(source, 16, device="cpu").peek()
    for patch, (y, x) in zip(batch["image"], batch["stored_origin"].tolist(), strict=True):
        expected = region(slide, y, x, (24, 32))
        np.testing.assert_array_equal(patch.permute(1, 2, 0), expected)


def test_patches_at_a_spacing(tmp_path):
    aperio(path := tmp_path / "slide.svs")
    assert_patches_lie_at_stored_origin(path)


@pytest.mark.corpus
def test_patches_of_a_real_slide(corpus):
    assert_patches_lie_at_stored_origin(corpus / "cmu-slide/cmu_small_region.svs")
