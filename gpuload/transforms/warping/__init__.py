"""Compose the maps of neighbouring geometric steps, and move each entry once."""
