"""Old names in sources. See `gpuload.compat`."""

MOVED = {
    "sources.concatenation": "sources.combine.concat",
    "sources.gridded": "sources.time_windows.store",
    "sources.indexing": "sources.core.indexed",
    "sources.mapping": "sources.combine.map",
    "sources.patches": "sources.patches.source",
    "sources.placements.drawn": "sources.patches.anywhere",
    "sources.placements.listed": "sources.patches.from_table",
    "sources.placements.masks": "sources.patches.foreground_mask",
    "sources.placements.tiling": "sources.patches.grid",
    "sources.plain": "sources.core.adapters",
    "sources.relations": "sources.combine.related",
    "sources.row_fields": "sources.rows.fields",
    "sources.rows": "sources.rows.source",
    "sources.scene": "sources.patches.aligned",
    "sources.subsets": "sources.combine.split",
    "sources.time_windows": "sources.time_windows.source",
    "sources.viewing": "sources.combine.views",
}
STATES: dict = {}
