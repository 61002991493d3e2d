"""Turn a batch of windows into the tables that every executor runs."""
