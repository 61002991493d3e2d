"""h5py has one lock for all threads, and holds it throughout `for ... in group.items()`."""

import sys


def is_held() -> bool:
    """Whether the calling thread holds it."""
    objects = sys.modules.get("h5py._objects")
    return objects is not None and hasattr(objects, "phil") and objects.phil._is_owned()
