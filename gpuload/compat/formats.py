"""Old names in formats, storage, tables and images. See `gpuload.compat`."""

MOVED = {
    "formats.conventions": "formats.cf",
    "formats.layout": "formats.codecs.layout",
    "formats.opening": "formats.open",
    "formats.packed": "formats.single_file",
    "formats.packed:PackedArray": "formats.single_file:SingleFileArray",
    "formats.sparse": "formats.memory",
    "formats.storage.archive": "storage.archive",
    "formats.storage.files": "storage.files",
    "formats.storage.location": "storage.location",
    "formats.storage.objects": "storage.objects",
    "formats.storage.remote": "storage.remote",
    "formats.storage.zarr_store": "storage.zarr_store",
    "formats.zarr_array": "formats.zarr.array",
    "sources.images": "sources.images.collection",
    "sources.listing": "sources.images.discover",
    "sources.listing:Entry": "sources.images.discover:ImageRef",
    "sources.statistics": "sources.images.stored_stats",
}
STATES = {"sources.images.collection:Images": {"_entries": "_refs"}}
