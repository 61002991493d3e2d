"""Where patches are taken: the values for `gl.patches(at=)`."""
