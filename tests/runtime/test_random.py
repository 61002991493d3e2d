"""The generator: known values, distributions and independence."""

import numpy as np
import pytest
import torch
from scipy import stats

from gpuload import random

N = 20_000
BOUND = 4.5 / N**0.5  # for a correlation


def test_the_hash_is_splitmix64():
    """The first outputs of the reference implementation, seeded with 0."""
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert random.bits(torch.zeros(1, dtype=torch.int64), 3).numpy().view("u8").tolist() == [
        expected
    ]


def test_keys_come_from_a_seed_a_generator_or_torch():
    assert torch.equal(random.keys(3, 5), random.keys(9, 5)[:3])
    assert len({*random.keys(1000, 5).tolist(), *random.keys(1000, 6).tolist()}) == 2000
    generator = torch.Generator().manual_seed(1)
    first, second = random.keys(4, generator), random.keys(4, generator)
    torch.manual_seed(1)
    assert torch.equal(random.keys(4), first)
    assert not torch.equal(first, second)


def test_every_device_draws_the_same_bits(real_device):
    keys = random.keys(50, 0)
    assert random.fold(keys.to(real_device), 7).tolist() == random.fold(keys.numpy(), 7).tolist()
    assert torch.equal(
        random.uniform(keys.to(real_device), (3, 4)).cpu(), random.uniform(keys, (3, 4))
    )


@pytest.mark.parametrize(("draw", "law"), [(random.uniform, "uniform"), (random.normal, "norm")])
def test_distribution_across_keys_and_within_one(draw, law):
    for values in (draw(torch.arange(N), ()), draw(random.keys(1, 0), (N,))[0]):
        assert (values.dtype, values.shape) == (torch.float32, (N,))
        assert stats.kstest(values, law).pvalue > 0.001
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < BOUND


def test_no_correlation_between_seeds_folds_or_elements():
    keys = random.keys(N, 0)
    related = [keys, keys + 1, random.keys(N, 1), *[random.fold(keys, n) for n in range(3)]]
    related += [random.fold(random.fold(keys, a), b) for a, b in [(0, 1), (1, 0)]]
    draws = torch.cat([random.uniform(each, 2).T for each in related])
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < BOUND
