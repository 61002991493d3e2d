"""Steps that move voxels."""
