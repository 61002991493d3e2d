"""Old names in the loader, sampling, the runtime and the tools. See `gpuload.compat`."""

MOVED = {
    "cli.bench": "tools.bench",
    "cli.check": "tools.check.check",
    "cli.finding": "tools.check.finding",
    "cli.info": "tools.info",
    "cli.main": "cli",
    "cli.stats": "tools.stats",
    "loading.loader": "loader.loader",
    "loading.report": "loader.report",
    "lru": "runtime.lru",
    "plots": "tools.show",
    "sampling.order": "sampling.batching",
    "sampling.order:Order": "sampling.batching:RankOrder",
    "sampling.selections:Drawn": "sampling.orders:WeightedOrder",
    "sampling.selections:InGroups": "sampling.orders:GroupedOrder",
    "sampling.selections:InRuns": "sampling.orders:LocalShuffle",
    "sampling.selections:InTurn": "sampling.orders:EpochOrder",
    "sources.processes": "runtime.processes",
    "stitching.canvas": "tools.stitch.canvas",
    "stitching.stitcher": "tools.stitch.stitcher",
}
STATES = {
    "sampling.batching:RankOrder": {"selection": "global_order"},
    "sampling.orders:EpochOrder": {"width": "global_batch_size", "_order": "_sorted"},
    "sampling.orders:LocalShuffle": {"_run": "_run_length"},
}
