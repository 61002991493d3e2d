"""Record what the released gpuload (commit 924aafd) gives, and what it pickles.

    PYTHONPATH=path/to/924aafd python tests/compat/record.py

Run it only with that commit, and only to add a case. It needs Lightning.
"""

import io
import json
import os
import pickle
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


class NameCollector(pickle.Unpickler):
    """Loads a pickle, and adds each of gpuload's classes and functions in it to `names`."""

    def __init__(self, pickled, names):
        super().__init__(io.BytesIO(pickled))
        self.names = names

    def find_class(self, module, name):
        if module.startswith("gpuload"):
            self.names.add(f"{module}:{name}")
        return super().find_class(module, name)


def from_here(text):
    """Take this run's folder and server out of a string."""
    if text == Path.cwd().name:  # a part of a `Path`. An absolute part discards those before it.
        return recording.FOLDER
    text = text.replace(os.environ[cases.SERVER], recording.URL)
    return text.replace(os.getcwd(), recording.FOLDER)


def pickles_of(case):
    """Before use and, if that changes it, after."""
    made = case.make()
    found = {"fresh": pickle.dumps(made)}
    (case.warm or case.use)(made)
    if (used := pickle.dumps(made)) != found["fresh"]:
        found["used"] = used
    return found


def record_checkpoint():
    model = Model(**cases.hyperparameters())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, **quiet)
    trainer.fit(model, model.hparams.loader)
    trainer.save_checkpoint("model.ckpt")
    saved = Path("model.ckpt").read_bytes()
    recording.CHECKPOINT.write_bytes(recording.rewrite_checkpoint(saved, from_here))
    loaded = torch.load("model.ckpt", weights_only=False)
    return summary.summarize(cases.use_hyperparameters(loaded["hyper_parameters"]))


def public_names():
    """Where each public class and function was defined."""
    modules = (gl, gl.transforms, gl.transforms.functional)
    values = [getattr(module, name) for module in modules for name in module.__all__]
    return sorted({f"{value.__module__}:{value.__name__}" for value in values if callable(value)})


def record(archive):
    results, pickled_names, described = {}, set(), {}
    for name, case in cases.CASES.items():
        results[name] = summary.summarize(case.use(case.make()))
        try:
            pickles = pickles_of(case)
        except (AttributeError, TypeError) as error:
            print(f"{name} cannot be pickled: {error}")
            continue
        for stage, pickled in pickles.items():
            result = summary.summarize(case.use(NameCollector(pickled, pickled_names).load()))
            member = f"{name}-{stage}"
            described[member] = name
            if result != results[name]:
                results[member] = result
            stored = recording.rewrite_pickle(pickled, from_here)
            assert Path.cwd().name.encode() not in stored, member
            archive.writestr(zipfile.ZipInfo(member), stored, zipfile.ZIP_DEFLATED)
    return results | {
        "checkpoint": record_checkpoint(),
        "pickles": described,
        "pickled names": sorted(pickled_names),
        "public names": public_names(),
        "rounding": summary.rounding(),
    }


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        recording.served(folder) as url,
        recording.inside(folder, url),
        zipfile.ZipFile(recording.PICKLES, "w") as archive,
    ):
        results = record(archive)
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}"
        for name, value in results.items()
    ]
    recording.RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
