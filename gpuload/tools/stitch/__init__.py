"""Blend predictions for tiles into whole arrays."""
