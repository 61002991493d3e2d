"""Run benchmarks: `python -m benchmarks [WORKLOAD ...] [--device cuda] [--output FILE]`."""

import argparse
import importlib
import sys
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.journal import JOURNAL, measure

# A function and its first arguments. Its module is imported late, so that it cannot stop others.
WORKLOADS = {
    "streaming": ["streaming.main_layouts"],
    "train": ["train.train"],
    "streaming-layouts": ["streaming.other_layouts"],
    "cells3d": ["transforms.cells3d"],
    "overlap": ["loading.overlap"],
    "end-to-end": ["loading.end_to_end"],
    "cells3d-profile": ["compiling.profile"],
    "cells3d-one-thread": ["transforms.cells3d_one_thread"],
    "tiles2d": ["tiles.tiles2d"],
    "dino": ["experiments.dino"],
    "jpeg-slide": ["jpeg_slide.jpeg_slide"],
    "spacing": ["experiments.spacing"],
    "call-overhead": ["compiling.call_overhead"],
    "compile-time": ["compiling.compile_time"],
    "plate": ["reading.warm", "plate"],
    "sharded": ["reading.warm", "sharded"],
    "volume": ["reading.warm", "volume"],
    "slide": ["reading.warm", "slide"],
    "half-blank-slide": ["reading.warm", "half-blank-slide"],
    "reuse": ["reuse.reuse"],
    "host-side": ["host_side.host_side"],
    "gil": ["conditions.gil"],
    "cold": ["conditions.cold"],
    "http": ["conditions.http"],
    "round-trips": ["streaming.round_trips"],
    "disk-cache": ["disk_cache.disk_cache"],
    "layouts": ["conditions.layouts"],
    "many-stores": ["conditions.many_stores"],
    "contrastive": ["jobs.contrastive"],
    "slides": ["jobs.slides"],
    "molecules": ["jobs.molecules"],
    "rows": ["jobs.rows"],
    "ten-times": ["scaling.ten_times"],
    "ranks": ["scaling.ranks"],
    "first-batch": ["scaling.first_batch"],
    "soak": ["scaling.soak"],
    "import-time": ["scaling.import_time"],
}


def run(name, device, rounds):
    where, *arguments = WORKLOADS[name]
    module, function = where.split(".")
    torch.manual_seed(0)  # or random draws could now and then make a peer's output look unlike ours
    workload = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    return workload(*arguments, device, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="write a line of JSON for each measurement")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(WORKLOADS)}")
    if args.output:
        args.output.write_text("")
        JOURNAL.path = args.output
    if torch.device(args.device).index is not None:
        torch.cuda.set_device(args.device)  # the journal reads the current GPU's memory
    measure("machine", timing.machine, args.device)
    unfit = "train" if args.device == "cpu" else "cells3d-one-thread"
    for name in args.workloads or [name for name in WORKLOADS if name != unfit]:
        measure(name, run, name, args.device, args.rounds)
    sys.exit(JOURNAL.failed)


if __name__ == "__main__":
    main()
