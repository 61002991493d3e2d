"""How chunks are encoded: layouts, headers and host decoders."""
