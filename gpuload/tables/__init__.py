"""Tables of samples, from frames and files, held as columns of numbers."""
