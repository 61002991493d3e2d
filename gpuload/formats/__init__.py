"""What is stored where: arrays, their layouts, and OME-Zarr metadata."""
