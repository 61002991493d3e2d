"""Transforms that are built from other transforms, and questions about them."""
