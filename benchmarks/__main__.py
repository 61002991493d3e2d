"""Run benchmarks: `python -m benchmarks [WORKLOAD ...] [--device cuda] [--output FILE]`."""

import argparse
import functools
import json
import sys
import traceback
from pathlib import Path

from benchmarks import (
    compiling,
    conditions,
    experiments,
    host_side,
    jobs,
    loading,
    reading,
    scaling,
    streaming,
    tiles,
    timing,
    train,
    transforms,
)

WORKLOADS = {
    "streaming": functools.partial(streaming.streaming, streaming.MAIN),
    "train": train.train,
    "streaming-layouts": functools.partial(streaming.streaming, streaming.OTHERS),
    "cells3d": transforms.cells3d,
    "overlap": loading.overlap,
    "end-to-end": loading.end_to_end,
    "cells3d-profile": compiling.profile,
    "cells3d-one-thread": transforms.cells3d_one_thread,
    "tiles2d": tiles.tiles2d,
    "dino": experiments.dino,
    "spacing": experiments.spacing,
    "call-overhead": compiling.call_overhead,
    "compile-time": compiling.compile_time,
    **{name: functools.partial(reading.warm, name) for name in reading.WORKLOADS},
    "host-side": host_side.host_side,
    "gil": conditions.gil,
    "cold": conditions.cold,
    "http": conditions.http,
    "round-trips": streaming.round_trips,
    "layouts": conditions.layouts,
    "many-stores": conditions.many_stores,
    "contrastive": jobs.contrastive,
    "slides": jobs.slides,
    "molecules": jobs.molecules,
    "rows": jobs.rows,
    "ten-times": scaling.ten_times,
    "ranks": scaling.ranks,
    "first-batch": scaling.first_batch,
    "soak": scaling.soak,
    "import-time": scaling.import_time,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="also write the results here, as JSON")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(WORKLOADS)}")
    results = {"machine": timing.machine(args.device)}
    print(results["machine"], flush=True)
    unfit = "train" if args.device == "cpu" else "cells3d-one-thread"
    for name in args.workloads or [name for name in WORKLOADS if name != unfit]:
        try:
            results[name] = WORKLOADS[name](args.device, args.rounds)
        except Exception as error:  # time on a GPU is scarce, so the other workloads still run
            traceback.print_exc()
            results[name] = {"error": repr(error)}
        print(f"{name}: {results[name]}", flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=2))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
