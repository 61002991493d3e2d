"""Record a release's results, its pickled recipes and a Lightning checkpoint.

    PYTHONPATH=path/to/release python tests/compat/record.py RELEASE

RELEASE is its name in `recording.RELEASES`. Run it again to add a case. It needs Lightning.
"""

import io
import json
import os
import pickle
import pickletools
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import lightning
import torch

import gpuload as gl

REPOSITORY = Path(__file__).parents[2]
if Path(gl.__file__).is_relative_to(REPOSITORY):
    sys.exit("put the released gpuload on PYTHONPATH: this would record the present code")
sys.path.insert(0, str(REPOSITORY))

from tests.compat import cases, recording, summary  # noqa: E402


class Model(lightning.LightningModule):
    def __init__(self, transform, source, loader, rate):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return batch["image"].mean() * self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def without_this_folder(pickled):
    """Rename this run's folder in each string of a pickle. Frames are optional, and left out."""
    operations = list(pickletools.genops(pickled))
    ends = [start for _, _, start in operations[1:]] + [len(pickled)]
    parts = []
    for (operation, value, start), end in zip(operations, ends, strict=True):
        if "UNICODE" in operation.name:
            text = value.replace(os.getcwd(), "/recorded").replace(Path.cwd().name, "recorded")
            parts.append(pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode())
        elif operation.name != "FRAME":
            parts.append(pickled[start:end])
    return b"".join(parts)


def record_checkpoint(path):
    model = Model(**cases.hyperparameters())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, **quiet)
    trainer.fit(model, model.hparams.loader)
    trainer.save_checkpoint("model.ckpt")
    result = io.BytesIO()
    with zipfile.ZipFile("model.ckpt") as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("/data.pkl"):
                content = without_this_folder(content)
            new.writestr(zipfile.ZipInfo(name), content)
    path.write_bytes(result.getvalue())


def record_recipes(release, path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in recording.recipes_of(release):
            protocol = 0 if name == "transforms-callables" else None  # the oldest, and the usual
            pickled = pickle.dumps(cases.CASES[name].make(), protocol)
            archive.writestr(zipfile.ZipInfo(name), pickled, zipfile.ZIP_DEFLATED)


def record_results(release, path):
    """A result is recorded once, and again only in a release that changes it."""
    releases = recording.up_to(release)
    results = {"rounding": summary.rounding()}
    for name, case in cases.CASES.items():
        if case.since not in releases:
            continue
        result = summary.summarize(case.use(case.make()))
        earlier = recording.latest(name, releases[:-1])
        if earlier is None or not summary.same(result, recording.results(earlier)[name]):
            results[name] = result
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}"
        for name, value in results.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(release):
    files = recording.FIXTURES / release
    files.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        recording.served(folder) as url,
        recording.inside(folder, url),
    ):
        record_results(release, files / "results.json")
        record_recipes(release, files / "recipes.zip")
        if not (files / "lightning.ckpt").exists():
            record_checkpoint(files / "lightning.ckpt")


if __name__ == "__main__":
    main(sys.argv[1])
