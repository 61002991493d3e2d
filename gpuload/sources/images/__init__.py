"""`gl.images`: find, open and name a collection of images."""
