"""Run benchmarks: `python -m benchmarks [WORKLOAD ...] [--device cuda] [--output FILE]`."""

import argparse
import json
from pathlib import Path

from benchmarks import loading, reading, timing, transforms

WORKLOADS = {
    "plate": reading.plate,
    "cells3d": transforms.cells3d,
    "cells3d-one-thread": transforms.cells3d_one_thread,
    "end-to-end": loading.end_to_end,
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
    for name in args.workloads or WORKLOADS:
        results[name] = WORKLOADS[name](args.device, args.rounds)
        print(f"{name}: {results[name]}", flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=2))


main()
