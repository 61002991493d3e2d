"""Headers of .npy files are parsed by many threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gpuload as gl


def test_only_one_header_is_parsed_at_a_time(tmp_path, monkeypatch):
    """Python 3.11's `ast` may raise SystemError otherwise."""
    parse, inside, counts = np.lib.format.read_array_header_1_0, [], []

    def slow(header):
        inside.append(header)
        time.sleep(0.01)
        counts.append(len(inside))
        inside.remove(header)
        return parse(header)

    paths = [tmp_path / f"{length}.npy" for length in range(1, 9)]
    for path in paths:
        np.save(path, np.zeros(int(path.stem)))
    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", slow)
    with ThreadPoolExecutor(8) as pool:
        assert [a.shape for a in pool.map(gl.open_array, paths)] == [(n,) for n in range(1, 9)]
    assert max(counts) == 1
