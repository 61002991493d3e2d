"""Tools that inspect data, measure loading, show batches and stitch predictions."""
