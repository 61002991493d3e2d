"""`gl.patches`: aligned patches of images, and where they are taken."""
