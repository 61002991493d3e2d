"""How requests treat a server, and the program that makes them."""

import contextlib
import email.utils
import os
import shutil
import signal
import ssl
import subprocess
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuload as gl
from gpuload.storage import servers, web
from tests.servers import serve
from tests.stores import assert_reads, values, write

WHOLE = [(0, 0, 0)], values().shape, "cpu"


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "a")
    with serve(tmp_path) as started:
        yield started


def open_as(scheme, server, **options):
    """The store "a" from a web server, or as a bucket of that server."""
    if scheme == "http":
        return gl.open_array(f"{server.url}/a", storage_options=options)
    options |= {"endpoint": server.url, "anon": True, "region": "us-east-1"}
    return gl.open_array("s3://a", storage_options=options)


def test_signed_urls_share_their_connections(tmp_path, server):
    np.save(tmp_path / "b.npy", values())
    for number in range(100):
        gl.open_array(f"{server.url}/b.npy?signature={number}")
    assert server.connections == 1
    assert server.requests[-1][0] == "/b.npy?signature=99"


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_the_limit_on_file_descriptors_bounds_the_requests(server, monkeypatch, scheme):
    monkeypatch.setattr(servers, "descriptor_limit", lambda: 32)
    monkeypatch.setattr(servers, "_PERMITS", {})
    array = open_as(scheme, server)
    server.delay = 0.01
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: gl.read(array, *WHOLE), range(3)))
    assert all(each[0].tolist() == values().tolist() for each in results)
    assert server.most_active <= 4


def test_connections_to_many_hosts_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "descriptor_limit", lambda: 16)
    monkeypatch.setattr(web, "_IDLE", defaultdict(list))
    np.save(tmp_path / "b.npy", values())
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(serve(tmp_path)) for _ in range(5)]
        for server in [*hosts, *hosts[::-1]]:
            gl.open_array(f"{server.url}/b.npy")
    assert [server.connections for server in hosts] == [2, 2, 2, 1, 1]  # two were kept


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_obeyed_and_uses_up_no_retry(server, monkeypatch, form):
    array = open_as("http", server, retries=1)
    pauses = []
    monkeypatch.setattr(servers, "_sleep", pauses.append)
    when = 7 if form == "seconds" else email.utils.formatdate(time.time() + 12, usegmt=True)
    replies = [(status, {"Retry-After": when}) for status in (429, 503, 503)]
    server.fault = lambda path: replies.pop() if replies and "c/0/0/0" in path else None
    assert_reads(array, values())
    assert len(pauses) == 3
    assert min(pauses) >= 7


def test_a_wait_beyond_the_deadline_names_the_option(server):
    array = open_as("http", server)
    server.fault = lambda path: (429, {"Retry-After": 3600})
    with pytest.raises(gl.ReadError, match=r"HTTP 429.*'deadline'"):
        gl.read(array, *WHOLE)


def test_a_busy_bucket_is_asked_until_the_deadline(server, monkeypatch):
    array = open_as("s3", server, retries=1)
    monkeypatch.setattr(servers, "_sleep", lambda seconds: None)
    replies = [503] * 5
    server.fault = lambda path: replies.pop() if replies and "c/0/0/0" in path else None
    assert_reads(array, values())


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_cut_reply_is_retried(server, scheme):
    array = open_as(scheme, server)
    replies = ["cut"] * 2
    server.fault = lambda path: replies.pop() if replies and "c/0/0/0" in path else None
    assert_reads(array, values())
    assert not replies


def test_a_redirect_is_followed_with_its_range(tmp_path, server):
    np.save(tmp_path / "b.npy", values())
    with serve(tmp_path) as first:
        first.fault = lambda path: (302, {"Location": f"{server.url}/b.npy?signed"})
        assert_reads(first.url.replace("://", "://me:word@") + "/c.npy", values())
    _, headers = server.requests[-1]
    assert "Range" in headers
    assert "Authorization" not in headers


def test_a_proxy_in_the_environment_is_used(tmp_path, server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serve(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert_reads(f"{server.url}/a", values())
    assert proxy.requests and not server.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes its certificate with openssl")
def test_https_needs_a_certificate_that_is_trusted(tmp_path, server, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    command += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"{server.url.replace('http', 'https')}/a"
    with pytest.raises(gl.ReadError, match="certificate"):
        gl.open_array(url, storage_options={"retries": 0})
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(web, "_IDLE", defaultdict(list))  # as in a new process
    assert_reads(url, values())


def test_a_header_cannot_hold_a_line_break(server):
    with pytest.raises(ValueError, match="character that HTTP forbids"):
        open_as("http", server, headers={"X-Key": "a\nRange: bytes=0-0"})


def test_a_query_may_hold_spaces_and_accents(tmp_path, server):
    assert_reads(f"{server.url}/a?name=é b%2F", values())
    assert server.requests[-1][0].endswith("?name=%C3%A9%20b%2F")


def test_obstore_s_options_are_refused_for_a_web_server(server):
    with pytest.raises(ValueError, match=r"client_options.*SSL_CERT_FILE"):
        open_as("http", server, client_options={})


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_ctrl_c_does_not_wait_for_a_silent_server(server, scheme):
    array = open_as(scheme, server, deadline=1000, retries=0)
    interrupted = threading.Event()
    once = threading.Lock()
    answered = []

    def keep_silent(path):
        if "/c/" in path:
            if once.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(20)
            answered.append(path)

    server.fault = keep_silent
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gl.read(array, *WHOLE)
        assert not answered
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)
    assert_reads(array, values())
