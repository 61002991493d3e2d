"""Compare a GPU route with the host, the first time that a process meets each layout on it."""

import dataclasses

import numpy as np
from torch import Tensor

from gpuload.reading.cuda.engine import Engine, Unfit
from gpuload.reading.host import executor as host
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import make_schedule


def verify(engine: Engine, route: str, plan: Plan, out: Tensor) -> None:
    """Raise `Unfit` if a sample of `out` differs from what the host decodes."""
    layouts = [array.layout for array in plan.arrays]
    for layout in set(layouts):
        if layout is None or (route, layout) in engine.verified:
            continue
        copy_array = plan.chunks.array[plan.spans.chunk[plan.copies.span]]
        mine = np.array([other == layout for other in layouts])[copy_array]
        if not mine.any():
            continue  # all fill values so far
        # The largest copy shows the most, and the one that compressed least is surely not blank.
        schedule = make_schedule(plan, np.array([0, len(plan.spans)]))
        stored = np.add.reduceat(schedule.block_stored_nbytes, schedule.block_bounds[:-1])[
            plan.copies.span
        ]
        sizes = plan.copies.extent.prod(axis=1)
        for copy in {int(np.argmax(mine * sizes)), int(np.argmax(mine * stored))}:
            if not _agrees(plan.only(copy), out):
                raise Unfit(f"its result differs from the host's for the layout {layout}")
        engine.verified.add((route, layout))


def _agrees(plan: Plan, out: Tensor) -> bool:
    copy = plan.copies[0]
    reach = (copy.extent - 1) * copy.stride
    low, high = copy.target + reach[reach < 0].sum(), copy.target + reach[reach > 0].sum() + 1
    actual = out.view(-1)[low:high].cpu().numpy()
    expected = actual.copy()  # the host overwrites the copy, and leaves what lies between its rows
    moved = dataclasses.replace(plan.copies, target=plan.copies.target - low)
    host.execute(dataclasses.replace(plan, copies=moved), expected)
    return expected.tobytes() == actual.tobytes()
