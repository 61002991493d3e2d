"""Old names in transforms. See `gpuload.compat`."""

MOVED = {
    "transforms.adjusting": "transforms.intensity.base",
    "transforms.affine": "transforms.geometry.affine",
    "transforms.color": "transforms.intensity.color",
    "transforms.compiler": "transforms.compiling.compile",
    "transforms.control": "transforms.engine.compose",
    "transforms.elastic": "transforms.geometry.elastic",
    "transforms.filters": "transforms.intensity.filters",
    "transforms.framing": "transforms.geometry.crop",
    "transforms.inspection": "transforms.engine.inspect",
    "transforms.intensity": "transforms.intensity.pointwise",
    "transforms.noise": "transforms.intensity.noise",
    "transforms.normalization": "transforms.intensity.normalize",
    "transforms.options": "transforms.engine.options",
    "transforms.pipeline": "transforms.engine.transform",
    "transforms.projection": "transforms.geometry.project",
    "transforms.repeating": "transforms.engine.repeat",
    "transforms.resizing": "transforms.geometry.resize",
    "transforms.running": "transforms.engine.run",
    "transforms.step": "transforms.engine.step",
    "transforms.turning": "transforms.geometry.flip",
}
STATES: dict = {}
