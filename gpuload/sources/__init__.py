"""Sources: sample numbers and keys become batches."""
