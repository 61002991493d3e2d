"""How near each GPU route comes to the slower of its two stages: fetching, and decoding."""

import math
from unittest import mock

import numpy as np

import gpuload as gl
from benchmarks import reading, stores, timing
from gpuload.reading.cuda import decode, fetch


def stages(read, route, device, rounds):
    """Milliseconds for a whole read, and for each of its stages replayed alone."""
    transport = fetch.TRANSPORTS[route]
    fetches, decodes = mock.Mock(wraps=transport.fetch), mock.Mock(wraps=decode.decode_wave)
    with (
        mock.patch.dict(fetch.TRANSPORTS, {route: transport._replace(fetch=fetches)}),
        mock.patch.object(decode, "decode_wave", decodes),
    ):
        read()
    engine = fetches.call_args.args[0]

    def replay(function, calls, stream):
        with engine.gpu.use(stream):
            for call in calls.call_args_list:
                function(*call.args)
            engine.gpu.block(engine.gpu.record())

    contenders = {
        "gpuload": lambda _: read(),
        "gpuload fetch": lambda _: replay(transport.fetch, fetches, engine.copy_stream),
        "gpuload decode": lambda _: replay(decode.decode_wave, decodes, engine.decode_stream),
    }
    return timing.race(contenders, tuple, len, device, rounds)


def saturation(device, rounds, batch=32):
    paths = stores.plate_arrays()
    windows = reading.random_windows(
        np.random.default_rng(), [*map(gl.open_array, paths)], count=batch
    )
    results = {}
    for route in ("gds", "staged"):
        read = reading.with_gpuload(paths, device, route)
        times = stages(lambda read=read: read(windows), route, device, rounds)
        results[route] = {
            "milliseconds": times,
            "share_of_slower_stage": round(
                max(times["gpuload fetch"], times["gpuload decode"]) / times["gpuload"], 2
            ),
            "delivered_gb_per_second": round(
                batch * math.prod(reading.WINDOW) * 4 / times["gpuload"] / 1e6, 2
            ),
        }
    return results
