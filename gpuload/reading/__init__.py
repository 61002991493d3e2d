"""Windows of arrays into tensors: the plan, and the executors that run it."""
