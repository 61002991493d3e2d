"""`gl.rows`: samples along the first axis of arrays."""
