"""Old names in reading. See `gpuload.compat`."""

MOVED = {
    "reading.routes": "reading.routing.routes",
}
STATES: dict = {}
