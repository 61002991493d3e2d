"""Old names in sources. See `gpuload.compat`."""

MOVED = {
    "sources.concatenation": "sources.combine.concat",
    "sources.gridded": "sources.time_windows.store",
    "sources.gridded:Timeline": "sources.time_windows.timeline:Timeline",
    "sources.images.collection:AxesError": "sources.images.opening:AxesError",
    "sources.images.collection:_Options": "sources.images.opening:Options",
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
    "sources.placements.drawn:Drawn": "sources.patches.anywhere:RandomPlaces",
    "sources.placements.drawn:_Foreground": "sources.patches.anywhere:ForegroundPlaces",
    "sources.placements.listed:_Listed": "sources.patches.from_table:TablePlaces",
    "sources.placements.masks:Mask": "sources.patches.foreground_mask:ForegroundMask",
    "sources.placements.tiling:_Grid": "sources.patches.grid:GridPlaces",
    "sources.plain:Items": "sources.core.adapters:DatasetSource",
    "sources.plain:Records": "sources.core.adapters:TableSource",
    "sources.scene:Scene": "sources.patches.aligned:AlignedImages",
}


def _upgrade_concat(state: dict) -> dict:
    """The entries that it has checked were described in other words."""
    if "_in_turn" in state:
        state |= {"_in_order": state.pop("_in_turn"), "_checked": {}}
    return state


def _upgrade_mask(state: dict) -> dict:
    if "_scene" in state:
        from gpuload.runtime.lru import Lru

        state |= {"_aligned": state.pop("_scene"), "_wholes": Lru(1 << 30)}
    return state


def _upgrade_patches(state: dict) -> dict:
    if "scene" in state:
        state |= {"aligned": state.pop("scene"), "_other_axes": state.pop("_others")}
    return {"read_sizes": {}, "masks": frozenset(), "_of_images": {}} | state


def _upgrade_stitcher(state: dict) -> dict:
    """It wrote the store itself, and took one prediction of a tile's size for each tile."""
    if "_scene" not in state:
        return state
    import numpy as np

    from gpuload.tools.stitch.cells import Cells
    from gpuload.tools.stitch.outputs import ZarrOutput

    aligned, weights, kind = state.pop("_scene"), state["_weights"], state["_kind"]
    output = object.__new__(ZarrOutput)
    vars(output).update(path=state["path"], folder=state.pop("_folder"), _root=state.pop("_root"))
    vars(output).update(_aligned=aligned, _overwrite=state.pop("_overwrite"), _renaming=False)
    ones = (1,) * weights.ndim
    return state | {
        "_aligned": aligned,
        "_output": output,
        "_read_size": weights.shape,
        "_blend": "mean" if (weights == 1).all() else "gaussian",
        "_passes": 1,
        "_corner": np.roll(state["_corner"], weights.ndim, axis=1),
        "_added": state.pop("_seen").astype(np.int32),
        "_kind": kind and ((kind[0], *weights.shape), kind[1]),
        "_cells": Cells(ones, ones, (0,) * weights.ndim),
        "_sketches": None,
        "_warned": True,  # it has no sketch of the tiles so far
        "_blending": False,
    }


STATES: dict = {
    "sources.combine.concat:Concat": _upgrade_concat,
    "sources.combine.map:Map": {"_count": "_worker_count"},
    "sources.combine.related:Partners": {
        "_kin": "_class",
        "_kin_before": "_first_excluded",
        "_span": "_stride",
    },
    "sources.combine.views:Views": {"_anchors": "indices", "entangled": "shares_data"},
    "sources.combine.wrapper:Subset": lambda old: {"dealt_images": frozenset()} | old,
    "sources.patches.aligned:AlignedImages": lambda old: {"_overlaid": {}} | old,
    "sources.core.adapters:DatasetSource": lambda old: {"_collate": None, "_thread_count": 1} | old,
    "sources.patches.anywhere:RandomPlaces": {"share": "fraction"},
    "sources.patches.foreground_mask:ForegroundMask": _upgrade_mask,
    "sources.patches.placement:Places": {"scene": "aligned"},
    "sources.patches.source:Patches": _upgrade_patches,
    "sources.rows.fields:Field": {
        "constant": "per_file",
        "unit": "item_shape",
        "widths": "row_lengths",
    },
    "sources.rows.source:Rows": {"_held": "_preloaded", "_widths": "_row_lengths"},
    "sources.time_windows.timeline:Timeline": {"stretch": "gaps_before"},
    "tools.stitch.stitcher:Stitcher": _upgrade_stitcher,
}
