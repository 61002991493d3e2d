"""What `gl.sampler(local=64)` saves: processor time for a sample, against a plain shuffle's."""

import time

import numpy as np

import gpuload as gl
from benchmarks import reading, stores
from benchmarks.journal import measure
from benchmarks.sizes import sized

RUN = 64
PLAIN_STEPS = sized(4, 2)  # for each round
LOCAL_STEPS = sized(512, 16)  # twice as long as a run lasts; a pass starts with nothing decoded
CHUNKS = sized((16, 512, 512), (16, 32, 32))


@stores.kept
def large_chunks(path):
    """256 zstd chunks of 8 MiB."""
    tile = stores.image(CHUNKS, np.random.default_rng(0)).astype(np.uint16)
    stores.tiled(path, tile, sized((4, 8, 8), (1, 4, 4)), chunks=CHUNKS)


def epoch(source, batch_size, device, **rule):
    """Processor seconds for a batch, each batch's origins, the last batch, and the report."""
    options = {"shuffle": True, "seed": 0, "device": device, "head_start": False}
    began, origins = time.process_time(), []
    with gl.Loader(source, batch_size, sampler=gl.sampler(**rule), **options) as loader:
        for batch in loader:
            origins.append(batch["origin"])
    seconds = (time.process_time() - began) / len(loader)
    return seconds, [each.cpu().numpy() for each in origins], batch["image"], loader.explain()


def against_a_plain_shuffle(path, size, batch_size, device, rounds):
    stores.warm(path)
    array = gl.open_array(path)
    source = gl.patches(gl.images(path, axes="zyx"), size, gl.anywhere(2**20))
    epoch(source, batch_size, device, steps=2)
    result = {}
    rules = {
        "plain": {"steps": PLAIN_STEPS * rounds},
        "local": {"steps": LOCAL_STEPS, "local": RUN},
    }
    for name, rule in rules.items():
        seconds, origins, last, report = epoch(source, batch_size, device, **rule)
        assert last[:, 0].cpu().equal(gl.read(array, origins[-1], size, device="cpu"))
        homes = [
            np.unique((each + np.array(size) // 2) // array.chunks, axis=0) for each in origins
        ]
        result[name] = {
            "processor_ms_a_batch": round(1000 * seconds, 2),
            "chunks_a_batch": round(float(np.mean(list(map(len, homes)))), 1),
            "amplification": round(report.amplification, 2),
            "held_mb": round(report.held_bytes / 1e6),
        }
    plain, local = (each["processor_ms_a_batch"] for each in result.values())
    return {"ratio": round(plain / local, 1), **result}


def reuse(device, rounds):
    volume = reading.WORKLOADS["volume"]
    rows = {
        "large chunks": (large_chunks(), sized((8, 96, 96), (8, 8, 8)), 16),
        "volume": (stores.volume(), volume.window, volume.batch),
    }
    return {
        name: measure(name, against_a_plain_shuffle, *row, device, rounds)
        for name, row in rows.items()
    }
