"""Print the API reference, from the docstrings: `python docs/api.py > docs/api.md`."""

import inspect
import re

import gpuload as gl
from gpuload.loader.report import Report
from gpuload.sources.images.collection import Images
from gpuload.sources.time_windows.source import TimeWindows
from gpuload.tables.table import Table
from gpuload.tools.stitch.stitcher import Stitcher

# What users call on the objects that they get.
MEMBERS = {
    gl.Loader: "peek set_epoch state_dict load_state_dict explain close epoch rank world_size",
    gl.Source: "gather column identity",
    gl.Cache: "clear budget nbytes",
    Report: "route amplification waited_share bottleneck advice",
    Images: "labels",
    Table: "filter rows",
    TimeWindows: "statistics",
    Stitcher: "add close",
}


def public():
    """Every public function, class and member, by the name that programs use."""
    modules = {"gl": gl, "gl.random": gl.random, "T": gl.transforms}
    for prefix, module in (modules | {"T.functional": gl.transforms.functional}).items():
        for name in module.__all__:
            if not inspect.ismodule(item := getattr(module, name)):
                yield f"{prefix}.{name}", item
    for kind, names in MEMBERS.items():
        yield from ((f"{kind.__name__}.{name}", getattr(kind, name)) for name in names.split())


def parameters(item):
    """None for what users do not call: properties, errors, and types that they are handed."""
    if isinstance(item, property) or (inspect.isclass(item) and item not in (gl.Loader, gl.Cache)):
        return None
    found = inspect.signature(item).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "others")]


def entry(name, item):
    listed = parameters(item)
    call = "" if listed is None else str(inspect.Signature(listed))
    text = inspect.cleandoc(item.__doc__ or "")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^(Args|Attributes|Returns|Raises):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}", "", text, flags=re.MULTILINE)
    return f"### {name}\n\n`{name}{call}`\n\n{text}".strip()


def page():
    note = "`python docs/api.py` writes this page from the docstrings. `T` is `gpuload.transforms`."
    return "\n\n".join(["# API reference", note, *[entry(*each) for each in public()]])


if __name__ == "__main__":
    print(page())
