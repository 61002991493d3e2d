"""Old names in reading. See `gpuload.compat`."""

MOVED: dict = {}
STATES: dict = {}
