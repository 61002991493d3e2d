"""Limits on what metadata may ask for. Each lies well above real use."""

MAX_CHUNK_BYTES = 16 << 30
MAX_METADATA_BYTES = 256 << 20
MAX_SHARD_INDEX_BYTES = 256 << 20
MAX_JSON_DEPTH = 100
MAX_SHARD_DEPTH = 8
MAX_AXES = 32
