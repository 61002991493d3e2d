"""The host executor: fetch, decode and copy on the CPU."""
