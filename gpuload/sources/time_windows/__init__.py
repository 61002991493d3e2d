"""`gl.time_windows`: variables of a grid at several times."""
