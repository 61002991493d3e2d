"""The C core: loops over files, ranges and blocks, on native threads that hold no GIL."""
