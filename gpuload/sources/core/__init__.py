"""What all sources share: the base class, batches in the making, and adapters."""
