"""From (seed, epoch, step, rank) to sample numbers, as pure functions."""
