"""A new format takes one row in the table of formats, and nothing else."""

import pickle
import struct

import numpy as np
import pytest

import gpuload as gl
from gpuload.formats.array import ReadMode
from gpuload.formats.registry import FORMATS, Format
from gpuload.formats.single_file import Contents, SingleFileArray
from tests import stores
from tests.servers import serve
from tests.stores import assert_reads, assert_same_bytes, values

LEVELS = [values((2, 20, 30)), values((2, 10, 15), seed=1)]


def parse_toy(extent, level):
    """The magic, then the offset and shape of each of two levels."""
    offset, *shape = struct.unpack_from("<4I", extent.peek(36), 4 + 16 * level)
    contents = Contents.uncompressed(extent, shape, "<u2", offset)
    contents.axes = ("c", "y", "x")
    contents.attrs = {"channel_names": ["DAPI", "GFP"]}
    return contents


def open_toy(location, key):
    return SingleFileArray(location, parse_toy, int(key or 0))


@pytest.fixture
def toy(tmp_path):
    fine, coarse = LEVELS
    header = struct.pack("<4s8I", b"TOY!", 36, *fine.shape, 36 + fine.nbytes, *coarse.shape)
    (path := tmp_path / "a.toy").write_bytes(header + fine.tobytes() + coarse.tobytes())
    FORMATS.append(Format("toy", (b"TOY!",), (".toy",), open_toy, is_image=True))
    yield path
    FORMATS.pop()


def test_a_new_format_takes_every_route(toy, way):
    assert_reads(toy, LEVELS[0], **way)


def test_a_new_format_is_found_by_magic_or_suffix_and_takes_a_key(toy):
    with serve(toy.parent) as server:
        assert_reads(f"{server.url}/a.toy/1", LEVELS[1])
    array = assert_reads(toy.rename(toy.with_suffix(".tif")), LEVELS[1], 1)
    assert_reads(pickle.loads(pickle.dumps(array)), LEVELS[1])
    (unknown := toy.with_suffix(".other")).write_bytes(b"anything")
    with pytest.raises(ValueError, match="TIFF, NIfTI, PNG, toy"):
        gl.open_array(unknown)


def test_a_new_format_gives_images_and_batches(toy):
    source = gl.patches(gl.images(toy, channels="GFP", level=1), (4, 5), gl.anywhere(6))
    (batch,) = gl.Loader(source, 6, seed=0, device="cpu")
    expected = stores.windows(LEVELS[1][1], batch["origin"].numpy(), (4, 5))
    assert_same_bytes(batch["image"].numpy()[:, 0], expected)


def test_a_new_format_refuses_a_truncated_file(toy):
    toy.write_bytes(toy.read_bytes()[:100])
    with pytest.raises(gl.ReadError, match=r"a\.toy is damaged"):
        gl.open_array(toy)


def test_an_array_says_how_it_is_read(tmp_path):
    planned = stores.write(tmp_path / "a")
    filtered = stores.write(tmp_path / "b", **stores.v2({"id": "bz2"}))
    modes = [gl.open_array(each).mode for each in (planned, filtered, np.zeros(3))]
    assert modes == [ReadMode.PLANNED, ReadMode.BY_CHUNK, ReadMode.BY_WINDOW]
