"""Make a `Transform` of steps, and run it on a batch."""
