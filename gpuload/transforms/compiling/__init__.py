"""The two ways in which `T.compile` turns a pipeline into a graph.

- `direct.py` serves pipelines of built-in steps. Inductor writes their code (`generating.py`),
  which is built (`building.py`) and kept on disk (`store.py`), under a key that covers all that it
  depends on (`fingerprint.py`). A later process only has to load it (`loading.py`).
- `dynamo.py` serves all others, through `torch.compile`. Only Dynamo can tell what a user's
  function depends on.

`generating.py` and `building.py` import Inductor, which takes seconds, so they are imported late.
"""
