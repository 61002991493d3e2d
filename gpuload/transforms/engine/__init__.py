"""What a step is, and how steps are composed, run and inspected."""
