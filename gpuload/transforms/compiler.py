"""Only the pickled recipes of 924aafd import this. They get the error of `engine.py`."""

import gpuload.transforms.engine  # noqa: F401
