"""Steps that change the values of voxels."""
