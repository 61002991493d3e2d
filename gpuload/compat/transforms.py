"""Old names in transforms. See `gpuload.compat`.

Old steps found their numbers by position. `_OldStage` gives them the names that today's use.
"""

from typing import Any

MOVED = {
    "transforms.adjusting": "transforms.intensity.base",
    "transforms.adjusting:_Adjustment": "transforms.intensity.base:_Intensity",
    "transforms.affine": "transforms.geometry.affine",
    "transforms.color": "transforms.intensity.color",
    "transforms.compiler": "transforms.compiling.compile",
    "transforms.control": "transforms.engine.compose",
    "transforms.control:_Apply": "transforms.engine.apply:Apply",
    "transforms.control:apply": "transforms.engine.apply:apply",
    "transforms.elastic": "transforms.geometry.elastic",
    "transforms.filters": "transforms.intensity.filters",
    "transforms.framing": "transforms.geometry.crop",
    "transforms.inspection": "transforms.engine.inspect",
    "transforms.inspection:Inverse": "transforms.engine.geometric:Inverse",
    "transforms.intensity": "transforms.intensity.pointwise",
    "transforms.intensity:_one_parameter": "transforms.intensity.pointwise:_run_kernel",
    "transforms.noise": "transforms.intensity.noise",
    "transforms.normalization": "transforms.intensity.normalize",
    "transforms.options": "transforms.engine.options",
    "transforms.pipeline": "transforms.engine.transform",
    "transforms.projection": "transforms.geometry.project",
    "transforms.repeating": "transforms.engine.repeat",
    "transforms.resizing": "transforms.geometry.resize",
    "transforms.running": "transforms.engine.run",
    "transforms.running:Stage": "compat.transforms:_OldStage",
    "transforms.step": "transforms.engine.step",
    "transforms.turning": "transforms.geometry.flip",
}
STATES: dict = {}

# For each intensity function: the parameter of each number after `p`, and its settings' names.
# "*sigma" stands for one range, or for as many as the setting "axes" says.
_FUNCTIONS = {
    "_additive": ("*std", ""),
    "_blur": ("*sigma", "axes radius"),
    "_channel_dropout": ("rate fill", "keep_one"),
    "_channel_shift": ("*shift", "axes per_channel"),
    "_cutout": ("*fraction fill", "axes count"),
    "_histogram_shift": ("strength", "points"),
    "_hsv": ("*hue *saturation *value white", ""),
    "_invert": ("maximum", ""),
    "_jitter": ("*brightness *contrast *saturation *hue white", ""),
    "_low_resolution": ("*scale", "axes"),
    "_multiplicative": ("*std", ""),
    "_normalize": ("", "center width"),
    "_normalize_range": ("", "low high clip"),
    "_percentiles": ("percentiles percentiles", "where per_channel clip"),
    "_poisson": ("*photons", ""),
    "_run_kernel": ("", "kernel name per_channel"),
    "_sharpen": ("*sigma amount amount", "axes radius"),
    "_stains": ("*scale *shift white", ""),
    "_standardize": ("", "where per_channel"),
}
_SPACING = ["spacing_z", "spacing_y", "spacing_x"]
_LAYOUTS = {
    "_Elastic": ["p", "magnitude", "magnitude", "wavelength", "wavelength", *_SPACING, "fill"],
    "_Pad": ["fill"],
    **{name: ["p"] for name in ("_Flip", "_QuarterTurn", "_Transpose")},
    **{name: ["p"] for name in ("_RandomCrop", "_WeightedCrop")},
}


class _OldStage:
    """Unpickles as today's `Stage`."""

    def __new__(cls, step: Any, path: Any, roles: Any, first: int, last: int) -> Any:
        from gpuload.transforms.running.run import Stage

        _upgrade(step, last - first)
        return Stage(step, path, roles, first, last)


def _upgrade(step: Any, count: int) -> None:
    """Update, in place, a step that has `count` numbers."""
    state = vars(step)
    if "layout" in state:  # several stages may share a step
        return
    match type(step).__name__:
        case "Inverse":
            _upgrade(step.original, count)
            layout = step.original.layout
        case "Gate":
            layout = ["p"] + ["cumulative_weights"] * (count - 1)
        case "_Views":
            layout = ["members"] * count
        case "_Intensity":
            layout = _upgrade_intensity(state)
        case "_Affine":
            state["shrink_bound"] = state.pop("most_shrinking")
            parts = [end for option, _, axes in state.pop("parts") for end in _ends(option, axes)]
            layout = ["p", *_SPACING, *parts, "fill"]
        case kind:
            layout = _LAYOUTS.get(kind, [])
    state["layout"] = tuple(layout)


def _upgrade_intensity(state: dict[str, Any]) -> list[str]:
    """Name the settings, and return the layout."""
    parameters, names = _FUNCTIONS[state["function"].__name__]
    settings = dict(zip(names.split(), state["settings"], strict=True))
    axes = settings.pop("axes", None)
    layout = ["p"] if state.pop("random") else []
    for name in parameters.split():
        layout += _ends(name[1:], axes) if name.startswith("*") else [name]
    if "kernel" in settings:
        layout += _ends(settings["name"], None)
    for statistic in ("center", "width", "low", "high"):
        if isinstance(settings.get(statistic), tuple):  # the span of its numbers
            start, stop = settings[statistic]
            layout += [statistic] * (stop - start)
            settings[statistic] = None
    state["settings"] = tuple(settings.items())
    return layout


def _ends(option: str, axes: int | None) -> list[str]:
    """The layout of one range, or of a range for each of the last `axes`."""
    names = [option] if axes is None else [f"{option}_{letter}" for letter in "zyx"[-axes:]]
    return [name for name in names for _ in ("low", "high")]
