"""The two ways in which `T.compile` turns a pipeline into a graph.

- `direct/` serves pipelines of built-in steps, on the versions of torch that it was tested on.
- `dynamo.py` serves all others, through `torch.compile`. Only Dynamo can tell what a user's
  function depends on.
"""
