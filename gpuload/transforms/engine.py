"""Only the pickled recipes of earlier releases import this. It tells how to convert them."""

raise ImportError(
    "this file holds a recipe that an earlier release of gpuload pickled: convert it once, with "
    "`gpuload migrate OLD NEW`, and load the new file"
)
