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
    "sources.processes": "runtime.processes",
    "stitching.canvas": "tools.stitch.canvas",
    "stitching.stitcher": "tools.stitch.stitcher",
}
STATES: dict = {}
