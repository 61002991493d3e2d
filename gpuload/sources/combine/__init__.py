"""Sources that are built from other sources."""
