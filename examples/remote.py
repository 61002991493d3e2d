"""Train a denoiser from a remote store, with a cache on disk and a local shuffle.

URL is a zarr array (z, y, x). Without one, this serves a synthetic store itself.
"""

import argparse
import contextlib
import functools
import http.server
import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch
import zarr

import gpuload as gl
from gpuload import transforms as T


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def synthetic_store(folder):
    """Yield the URL of a noisy volume on this machine."""
    z, y, x = np.ogrid[:32, :256, :256]
    photons = 60 + 40 * np.sin(z / 9 + y / 13) * np.cos(x / 11)
    data = np.random.default_rng(0).poisson(photons).astype("uint16")
    zarr.create_array(f"{folder}/volume.zarr", data=data, chunks=(32, 128, 128))
    for path in Path(folder).rglob("*"):  # a file that was only just written would not be cached
        os.utime(path, (1e9, 1e9))
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/volume.zarr"
        server.shutdown()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?")
url = parser.parse_args().url

with contextlib.ExitStack() as stack:
    scratch = stack.enter_context(tempfile.TemporaryDirectory())  # a lasting one serves later runs
    url = url or stack.enter_context(synthetic_store(scratch))

    source = gl.patches(gl.images(url, axes="zyx"), (4, 16, 16), gl.anywhere(256))
    cache = gl.Cache("10GB", folder=scratch)
    sampler = gl.sampler(local=32)
    loader = gl.Loader(source, 16, T.standardize(), shuffle=True, sampler=sampler, cache=cache)

    model = torch.nn.Conv3d(1, 1, 3, padding=1).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses, downloads = [], []
    for epoch in range(2):
        for batch in loader:
            image = batch["image"]
            loss = (model(image + torch.randn_like(image)) - image).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        downloads.append(cache.misses - sum(downloads))
        print(f"epoch {epoch}: loss {losses[-1]:.2f}, {downloads[-1]} chunks downloaded")
    print(loader.explain())
    loader.close()
    assert losses[-1] < losses[0]
