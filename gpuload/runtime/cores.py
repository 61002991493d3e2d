"""How many cores this process may keep busy."""

import functools
import math
import os
import re
import warnings
from pathlib import Path

import torch.utils.data

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def thread_count() -> int:
    """`GPULOAD_THREADS`, or this process's part of what affinity, cgroups and SLURM allow."""
    if chosen := os.environ.get("GPULOAD_THREADS"):
        if not chosen.isdigit() or int(chosen) < 1:
            raise ValueError(f"GPULOAD_THREADS={chosen!r} must be an integer above 0")
        return int(chosen)
    worker = torch.utils.data.get_worker_info()
    return max(1, _cores_of_rank(os.getpid()) // (worker.num_workers if worker else 1))


@functools.lru_cache(1)
def _cores_of_rank(pid: int) -> int:
    # torchrun and mpirun start ranks within one SLURM task; srun starts a task for each.
    within_task = _number("LOCAL_WORLD_SIZE") or _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    tasks = _number("SLURM_STEP_TASKS_PER_NODE") or _number("SLURM_NTASKS_PER_NODE") or 1
    ranks = max(within_task, tasks)
    if not hasattr(os, "sched_getaffinity"):
        warnings.warn(
            "this system has no CPU affinity, so gpuload uses every core. Set "
            "GPULOAD_THREADS to choose",
            stacklevel=1,
        )
    allowed = _affinity(pid)
    # A rank that was pinned to cores of its own has fewer than its launcher.
    limits = [allowed, max(allowed, _affinity(os.getppid())) // ranks]
    if quota := _cgroup_quota():
        limits.append(quota // ranks)
    if per_task := _number("SLURM_CPUS_PER_TASK"):
        limits.append(per_task * tasks // ranks)
    elif on_node := _number("SLURM_CPUS_ON_NODE"):
        limits.append(on_node // ranks)
    return min(limits)


def _number(variable: str) -> int:
    """The integer that an environment variable starts with, as in SLURM's "4(x2)"; or 0."""
    return int(match[0]) if (match := re.match(r"\d+", os.environ.get(variable, ""))) else 0


def _affinity(pid: int) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    except (AttributeError, OSError):  # macOS and Windows have no affinity to ask for
        return os.cpu_count() or 1


def _cgroup_quota() -> int:
    """The tightest CPU quota of this process's control groups and their parents; 0 for none."""
    quotas = []
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # Version 1 names its controllers, and has the quota and the period in two files.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
            words = " ".join(_text(folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdigit():
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=0)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
