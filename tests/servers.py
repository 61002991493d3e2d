"""A web server on loopback that serves a folder, with faults and delay on request."""

import contextlib
import email.utils
import http.server
import os
import re
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Server(http.server.ThreadingHTTPServer):
    """`fault(path)` may return a status, a status and headers, or "cut", "stall" or "drop"."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, root, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay = Path(root), delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = True
        self.fault = lambda path: None
        self.requests = []  # (path with query, headers)
        self.methods = []  # of those requests
        self.head_status = None  # with which every HEAD is refused
        self.connections = 0
        self.sent = self.active = self.most_active = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def process_request(self, request, address):
        self.connections += 1
        super().process_request(request, address)

    def handle_error(self, request, address):
        pass  # clients hang up on purpose


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            server.methods.append(self.command)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.delay)
        with server.lock:
            server.active -= 1
        path = unquote(urlsplit(self.path).path)
        fault, file = server.fault(path), server.root / path.lstrip("/")
        if self.command == "HEAD":
            fault = fault or server.head_status
        if fault in ("stall", "drop"):
            server.closing.wait(30 * (fault == "stall"))
            self.close_connection = True
        elif isinstance(fault, tuple):
            self._reply(*fault, b"")
        elif isinstance(fault, int) or not file.is_file():
            self._reply(fault or 404, {}, f"{self.path} {self.headers}".encode())
        else:
            self._send(file, fault == "cut")

    do_HEAD = do_GET

    def _send(self, file, cut):
        status = file.stat()
        size = status.st_size
        headers = {
            "ETag": f'"{status.st_mtime_ns:x}-{size:x}"',
            "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
        }
        low, high = 0, size
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted := self.server.ranges and wanted:
            low = int(wanted[1]) if wanted[1] else max(size - int(wanted[2]), 0)
            high = min(int(wanted[2]) + 1, size) if wanted[1] and wanted[2] else size
            if low >= size:
                return self._reply(416, {}, b"")
            headers["Content-Range"] = f"bytes {low}-{high - 1}/{size}"
        with file.open("rb") as source:
            source.seek(low)
            self._reply(206 if wanted else 200, headers, source.read(high - low), cut)

    def _reply(self, status, headers, body, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        body = body * (self.command == "GET")
        with self.server.lock:
            self.server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut


def age(folder):
    """Date files back, so that what is parsed from them gets cached."""
    for file in folder.rglob("*"):
        os.utime(file, ns=(0, file.stat().st_mtime_ns - 100 * 10**9))


@contextlib.contextmanager
def serve(root, delay=0.0):
    with Server(root, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
