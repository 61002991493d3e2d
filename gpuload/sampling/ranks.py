"""This process's rank, and a seed that all ranks agree on."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.distributed as dist

from gpuload.common.options import check_int
from gpuload.runtime.device import Cuda

WorldSize = int | Literal["auto"] | None


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def resolve(rank: int | None, world_size: WorldSize) -> tuple[int, int]:
    """The rank and the world size, from `torch.distributed` unless they are given."""
    if world_size is None or world_size == "auto":
        world_size = dist.get_world_size() if _distributed() else 1
    elif isinstance(world_size, str):
        raise ValueError(f"world_size={world_size!r} must be a number of ranks, or 'auto'")
    world_size = check_int("world_size", world_size)
    if rank is None:
        if world_size > 1 and not _distributed():
            raise ValueError(f"world_size={world_size} needs rank= too, without torch.distributed")
        rank = dist.get_rank() if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} must be from 0 to world_size - 1, which is {world_size - 1}")
    return int(rank), world_size


def agreed_seed(world_size: int, needed: bool, find_gpu: Callable[[], Cuda | None]) -> int:
    """Rank 0's draw from torch's generator. `needed` says that the order depends on it."""
    seed = [int(torch.randint(2**53, (), device="cpu"))]  # exact in any JSON reader
    if world_size > 1 and _distributed() and dist.get_world_size() == world_size:
        # The configuration reads like "cpu:gloo,cuda:nccl", even if no backend was named.
        gpu = None if "cpu:" in dist.get_backend_config() else find_gpu()
        dist.broadcast_object_list(seed, device=gpu.device if gpu else None)
    elif world_size > 1 and needed:
        raise ValueError("ranks that shuffle must agree on the order: pass the same seed= to each")
    return seed[0]
