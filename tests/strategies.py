"""Random ways to encode a store, for Hypothesis."""

import numcodecs
from hypothesis import strategies as st
from zarr.codecs import BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from tests import stores

CNAMES = st.sampled_from(["zstd", "lz4", "lz4hc", "zlib"])
BLOCK_SIZES = st.sampled_from([0, 128, 200, 333, 1024, 4096])


@st.composite
def layouts(draw, chunks):
    if draw(st.booleans()):
        blosc = st.builds(
            numcodecs.Blosc, CNAMES, st.integers(0, 5), st.integers(0, 2), BLOCK_SIZES
        )
        plain = st.sampled_from(
            [None, numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.Zlib(), numcodecs.GZip()]
        )
        separator = {"name": "v2", "separator": draw(st.sampled_from("./"))}
        return stores.v2(
            draw(blosc | plain), order=draw(st.sampled_from("CF")), chunk_key_encoding=separator
        )
    blosc = st.builds(
        stores.blosc,
        CNAMES,
        st.sampled_from(["noshuffle", "shuffle", "bitshuffle"]),
        BLOCK_SIZES,
        typesize=st.sampled_from([None, None, 1, 3, 4, 8, 20]),
    )
    plain = st.sampled_from([None, ZstdCodec(), ZstdCodec(checksum=True), GzipCodec()])
    codecs = [draw(blosc | plain), draw(st.sampled_from([None, Crc32cCodec()]))]
    orders = st.lists(st.permutations(range(len(chunks))), max_size=2)
    options = {
        "compressors": [codec for codec in codecs if codec],
        "serializer": BytesCodec(endian=draw(st.sampled_from(["little", "big"]))),
        "filters": [TransposeCodec(order=order) for order in draw(orders)],
    }
    if draw(st.booleans()):
        shape = tuple(n * draw(st.integers(1, 3)) for n in chunks)
        options["shards"] = {
            "shape": shape,
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
    return options
