"""What the release pickled still loads, and behaves as it did."""

import collections
import io
import pickle

import pytest
import torch

from tests.compat import cases, recording

PICKLES = recording.results()["pickles"]


class _Walker(pickle.Pickler):
    def __init__(self):
        super().__init__(io.BytesIO())
        self.found = collections.defaultdict(list)

    def persistent_id(self, value):
        if type(value).__module__.startswith("gpuload"):
            self.found[type(value)].append(value)


def instances(value):
    """gpuload's objects within `value`, by class. It pickles `value` to find them."""
    walker = _Walker()
    walker.dump(value)
    return walker.found


@pytest.mark.parametrize("name", PICKLES)
def test_a_released_pickle_behaves_as_it_did(name, recorded_data):
    loaded = pickle.loads(recording.stored_pickle(name))
    case = PICKLES[name]
    result = cases.CASES[case].use(loaded)
    recording.assert_as_recorded(result, name if name in recording.results() else case)


@pytest.mark.parametrize("name", [name for name in PICKLES if name.endswith("-fresh")])
def test_a_released_pickle_lacks_no_attribute(name, recorded_data):
    """This finds a renamed or added attribute even where the case does not use it."""
    loaded = instances(pickle.loads(recording.stored_pickle(name)))
    for kind, new in instances(cases.CASES[PICKLES[name]].make()).items():
        attributes = set.intersection(*[set(getattr(each, "__dict__", ())) for each in new])
        for old in loaded[kind]:
            absent = [attribute for attribute in attributes if not hasattr(old, attribute)]
            assert not absent, f"an old {kind.__name__} lacks {absent}: see gpuload/compat"


def test_a_released_lightning_checkpoint_loads(recorded_data):
    saved = recording.rewrite_checkpoint(recording.CHECKPOINT.read_bytes(), recording.to_here)
    checkpoint = torch.load(io.BytesIO(saved), weights_only=False)
    result = cases.use_hyperparameters(checkpoint["hyper_parameters"])
    recording.assert_as_recorded(result, "checkpoint")
