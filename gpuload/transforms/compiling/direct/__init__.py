"""Compile built-in steps with Inductor alone, so that a new process starts quickly.

This uses torch's private API, so it is fenced in. `graph_for` is the only entry, and `T.compile`
works without it.

Inductor writes a pipeline's code (`generating.py`), which is built (`building.py`) and kept on disk
(`store.py`), under a key that covers all that it depends on (`fingerprint.py`). A later process
only has to load it (`loading.py`) and run it (`graph.py`).

`generating.py` and `building.py` import Inductor, which takes seconds, so they are imported late.
"""

from gpuload.transforms.compiling.direct.graph import graph_for

__all__ = ["graph_for"]
