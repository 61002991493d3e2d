"""Threads, processes and devices, and the helpers that coordinate them."""
