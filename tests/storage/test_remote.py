"""HTTP and S3, against servers on loopback."""

import base64
import http.server
import os
import pickle
import shutil
import threading
import traceback

import boto3
import h5py
import numpy as np
import pytest
import tifffile
import torch
import zarr
from moto.server import ThreadedMotoServer

import gpuload as gl
from gpuload.storage.s3_region import region_of
from tests import stores
from tests.batches import Corners
from tests.servers import age, serve
from tests.stores import LAYOUTS, assert_reads, values, write

CORNER = [(0, 0, 0)], (1, 2, 2), "cpu"
BRIEF = {"deadline": 0.6}


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as started:
        yield started


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("layout", ["raw", "lz4", "blosc-crc32c", "sharded-raw", "sharded-blosc"])
def test_zarr_with_or_without_ranges(tmp_path, server, device, layout, ranges):
    write(tmp_path / "é b.zarr", **LAYOUTS[layout])
    server.ranges = ranges
    assert_reads(f"{server.url}/é b.zarr/", values(), device=device)


def test_other_formats_and_plates(tmp_path, server):
    np.save(tmp_path / "a.npy", values())
    np.savez_compressed(tmp_path / "a.npz", x=values(), y=[1])
    tifffile.imwrite(tmp_path / "a.tif", values(), tile=(16, 16), compression="lzw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values(), compression="gzip")
    write(tmp_path / "a")
    stores.zip_folder(tmp_path / "a", tmp_path / "a.zip")
    for name in ("a.npy", "a.npz/x", "a.tif", "a.h5/x", "a.zip", "a/zarr.json"):
        assert_reads(f"{server.url}/{name}", values())
    data = values((1, 2, 3, 20, 30))
    image = {"data": data, "channels": ["a", "b"]}
    stores.write_plate(tmp_path / "plate", {"A/1": image, "B/2": image}, zarr_format=2)
    images = gl.images(f"{server.url}/plate", channels="b")
    assert images.names == ["A/1/0", "B/2/0"]
    sample = gl.patches(images, (3, 20, 30), gl.anywhere(1))[0]
    stores.assert_same_bytes(sample["image"].numpy(), data[0, 1:])
    with pytest.raises(FileNotFoundError, match="nothing"):
        gl.open_array(f"{server.url}/nothing")


def test_requests_are_ranged_coalesced_and_concurrent(tmp_path, server):
    data = values((8, 1024, 1024))
    write(tmp_path / "big", data, (1, 1024, 1024), compressors=stores.blosc(blocksize=32768))
    write(tmp_path / "shards", data, (1, 64, 64), shards=(1, 1024, 1024))
    server.delay = 0.05
    # A shard is in Morton order, so a row of chunks has gaps, and short ones are downloaded too.
    for name, share in (("big", 0.1), ("shards", 0.25)):
        array = gl.open_array(f"{server.url}/{name}")
        server.requests.clear()
        server.sent = server.most_active = 0
        actual = stores.read(array, [(0, 512, 0)], (8, 64, 1024), device="cpu")
        stores.assert_same_bytes(actual[0], data[:, 512:576])
        # For each file its table, and one or two runs of data.
        assert sum("/c/" in path for path, _ in server.requests) <= 24
        assert server.most_active >= 4
        assert server.sent < data.nbytes * share


def test_404_is_the_fill_value_only_while_the_array_is_there(tmp_path, server):
    write(tmp_path / "a", fill_value=9)
    (tmp_path / "a/c/0/0/0").unlink()
    array = gl.open_array(f"{server.url}/a")
    assert gl.read(array, *CORNER).tolist() == [[[[9, 9], [9, 9]]]]
    assert array.missing_chunks == 1
    with pytest.raises(gl.ReadError, match="a/c/0/0/0"):
        gl.read(array, *CORNER, missing="error")
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(gl.ReadError, match="removed or renamed"):
        gl.read(array, *CORNER)


@pytest.mark.parametrize("layout", ["raw", "zstd", "blosc-zlib", "sharded-zstd"])
def test_truncated_empty_and_replaced_files(tmp_path, server, layout):
    writable = write(tmp_path / "a", **LAYOUTS[layout])
    array = gl.open_array(f"{server.url}/a")
    for seed in range(2):
        writable[...] = values(seed=seed)
        age(tmp_path)
        assert_reads(array, values(seed=seed))
    file = tmp_path / "a/c/0/0/0"
    for content in (file.read_bytes()[:-1], b""):
        file.write_bytes(content)
        with pytest.raises(gl.ReadError, match=f"{server.url}/a/c/0/0/0"):
            gl.read(array, *CORNER)


def test_a_file_replaced_between_two_requests_gives_the_new_data(tmp_path, server):
    writable = write(tmp_path / "a", **LAYOUTS["sharded-zstd"])
    array = gl.open_array(f"{server.url}/a")
    server.requests.clear()

    def replace_once(path):
        if "/c/" in path and sum("/c/" in each for each, _ in server.requests) == 2:
            writable[...] = values(seed=1)

    server.fault = replace_once
    assert gl.read(array, *CORNER).tolist() == [values(seed=1)[:1, :2, :2].tolist()]


def test_a_shard_that_was_found_before_takes_one_request(tmp_path, server):
    write(tmp_path / "a", **LAYOUTS["sharded-zstd"])
    age(tmp_path)
    array = gl.open_array(f"{server.url}/a")
    for count in (2, 1):
        server.requests.clear()
        assert gl.read(array, *CORNER).tolist() == [values()[:1, :2, :2].tolist()]
        assert sum("/c/" in path for path, _ in server.requests) == count
    zarr.open_array(tmp_path / "a").attrs["unit"] = "nm"
    with pytest.raises(gl.ReadError, match="changed since it was opened"):
        gl.read(array, *CORNER)


@pytest.mark.parametrize("missing", ["fill", "error"])
def test_a_chunk_that_is_added_to_a_known_shard_is_seen(tmp_path, server, missing):
    data = values((1, 8, 16)) | 1
    writable = zarr.create_array(
        tmp_path / "a", shape=data.shape, dtype=data.dtype, chunks=(1, 8, 8), shards=data.shape
    )
    writable[..., 8:] = data[..., 8:]
    age(tmp_path)
    array = gl.open_array(f"{server.url}/a", missing=missing)
    gl.read(array, [(0, 0, 8)], (1, 8, 8), "cpu")
    writable[...] = data
    assert gl.read(array, *CORNER).tolist() == [data[:1, :2, :2].tolist()]


@pytest.mark.parametrize("fault", [503, 500, 429, "drop", "cut"])
def test_one_fault_is_retried(tmp_path, server, fault):
    write(tmp_path / "a")
    faults = [fault]
    server.fault = lambda path: faults.pop() if faults and "/c/" in path else None
    assert_reads(f"{server.url}/a", values())
    assert not faults


def test_a_server_may_answer_403_for_absent_metadata(tmp_path, server):
    zarr.create_array(tmp_path / "a", data=values(), zarr_format=2)
    server.fault = lambda path: None if (tmp_path / path.lstrip("/")).exists() else 403
    assert_reads(f"{server.url}/a", values())
    with pytest.raises(gl.ReadError, match="HTTP 403"):
        gl.open_array(f"{server.url}/b")


@pytest.mark.parametrize("fault", [401, 403, 500, 503, "drop", "cut", "stall"])
def test_a_lasting_fault_names_the_url_and_no_secret(tmp_path, server, fault):
    write(tmp_path / "a")
    url = server.url.replace("://", "://me:SECRET1@") + "/a?token=SECRET2"
    array = gl.open_array(url, storage_options=BRIEF | {"headers": {"X-Key": "SECRET3"}})
    path, headers = server.requests[-1]
    assert (path, headers["X-Key"]) == ("/a/zarr.json?token=SECRET2", "SECRET3")
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:SECRET1").decode()
    server.requests.clear()
    server.fault = lambda path: fault if "/c/" in path else None
    with pytest.raises(gl.ReadError, match=f"{server.url}/a/c/0/0/0") as raised:
        gl.read(array, *CORNER)
    # Six attempts. libcurl repeats one whose connection was dropped after an earlier use.
    assert sum("/c/" in path for path, _ in server.requests) <= (12 if fault == "drop" else 6)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + repr(array)
    assert raised.value.__context__ is None


def test_a_server_without_ranges_is_pointed_out(tmp_path, server):
    np.save(tmp_path / "a.npy", data := values((2, 1024, 1024)))
    server.ranges = False
    with pytest.warns(gl.FallbackWarning, match="does not serve ranges"):
        assert_reads(f"{server.url}/a.npy", data)


def test_a_cache_saves_the_download(tmp_path, server):
    write(tmp_path / "a", data := values((2, 512, 512)), (2, 512, 512))
    age(tmp_path)
    array, cache = gl.open_array(f"{server.url}/a"), gl.Cache("10MB")
    assert_reads(array, data, device="cpu", cache=cache)
    server.sent = 0
    assert_reads(array, data, device="cpu", cache=cache)
    assert server.sent < data.nbytes / 20


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("bucket", [False, True])
def test_a_used_client_works_in_forked_workers(tmp_path, server, bucket):
    write(tmp_path / "a")
    options = {"endpoint": server.url, "anon": True, "region": "us-east-1"} if bucket else {}
    array = gl.open_array("s3://a" if bucket else f"{server.url}/a", storage_options=options)
    array = pickle.loads(pickle.dumps(assert_reads(array, values())))
    loader = torch.utils.data.DataLoader(
        Corners(array), 2, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert torch.cat(list(loader)).tolist() == values()[:4, :2, :2].tolist()


@pytest.fixture
def clean_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.usefixtures("clean_environment")
def test_s3_with_credentials_from_each_usual_place(tmp_path, monkeypatch):
    write(tmp_path / "a", **LAYOUTS["sharded-blosc"])
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        client = boto3.client("s3", "us-east-1", None, False, None, endpoint, "dummy", "dummy")
        client.create_bucket(Bucket="bucket")
        for file in filter(lambda path: path.is_file(), (tmp_path / "a").rglob("*")):
            client.upload_file(file, "bucket", f"my data/{file.relative_to(tmp_path)}")

        def check(**options):
            array = gl.open_array("s3://bucket/my data", "a", storage_options=options)
            assert_reads(array, values())

        check(endpoint=endpoint, access_key_id="dummy", secret_access_key="dummy")
        check(endpoint_url=endpoint, key="dummy", secret="dummy")
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/credentials").write_text(
            "[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
        )
        check(endpoint=endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        check()
        with pytest.raises(FileNotFoundError, match="s3://bucket/my data holds a"):
            gl.open_array("s3://bucket/my data/b")
    finally:
        moto.stop()


@pytest.mark.usefixtures("clean_environment")
def test_google_cloud_storage(tmp_path, server):
    write(tmp_path / "bucket/a", **LAYOUTS["sharded-zstd"])
    account = (
        f'{{"gcs_base_url": "{server.url}", "disable_oauth": true, "client_email": "", '
        '"private_key": "", "private_key_id": ""}'
    )
    options = {"service_account_key": account, "client_options": {"allow_http": True}}
    assert_reads(gl.open_array("gs://bucket/a", storage_options=options), values())


def test_a_url_with_no_known_suffix(tmp_path, server):
    tifffile.imwrite(tmp_path / "download", values(), photometric="minisblack")
    with h5py.File(tmp_path / "a.nc4", "w") as file:
        file["x"] = values()
    for name in ("download", "a.nc4/x"):
        assert_reads(f"{server.url}/{name}", values())


def test_only_not_found_means_absent_in_another_library_s_store():
    class Unsure(zarr.storage.MemoryStore):
        async def getsize(self, key):
            raise FileNotFoundError(key)  # as fsspec does for any HTTP status

        async def get(self, key, *args, **options):
            if failing and key.startswith("c/"):
                raise OSError("503")
            return await super().get(key, *args, **options)

    failing = False
    array = zarr.create_array(Unsure(), data=values(), chunks=(1, 8, 8), shards=(1, 16, 16))
    assert_reads(array, values())
    failing = True
    with pytest.raises(gl.ReadError, match="503"):
        gl.read(array, *CORNER)


def test_the_region_of_a_bucket_is_taken_from_any_reply():
    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(301)
            self.send_header("x-amz-bucket-region", self.path[1:])
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirect) as started:
        threading.Thread(target=started.serve_forever, daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{started.server_port}"}
        assert region_of("eu-west-2", options) == "eu-west-2"
        assert region_of("no.region", options) is None
        started.shutdown()
