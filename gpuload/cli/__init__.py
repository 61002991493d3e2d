"""The `gpuload` command."""
