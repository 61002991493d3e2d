"""What a step is: its options, its draws, and the entries that it takes from a batch."""
