"""Where a loader stands in its order, and how that is saved."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

from gpuload.sampling.order import Cursor, Order

STATE_VERSION = 1


class Sampler:
    """`loader.sampler`. Training frameworks call its `set_epoch`."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.received = Cursor(0, 0)  # just past the last batch that the loop got
        self.upcoming = Cursor(0, 0)  # where the next iterator starts

    def delivered(self, epoch: int, after: Cursor) -> None:
        self.received, self.upcoming = after, Cursor(epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        """Start the next iterator at this epoch. A position just loaded within it is kept."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch={epoch} must not be negative")
        if epoch != self.upcoming.epoch:
            self.upcoming = Cursor(int(epoch), 0)
        self.received = self.upcoming

    def state_dict(self) -> dict[str, Any]:
        order = self.order
        fixed = {"length": order.length, "shuffle": order.shuffle, "seed": order.seed}
        return {"version": STATE_VERSION, **fixed, **self.received._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        if state.get("version", STATE_VERSION) != STATE_VERSION:
            raise ValueError(
                f"the state has version {state['version']}, but this gpuload reads only "
                f"{STATE_VERSION}: upgrade gpuload"
            )
        if absent := sorted(own.keys() - state.keys()):
            raise ValueError(f"this is not a loader's state: it lacks {absent}")
        for name in ("length", "shuffle"):
            if state[name] != own[name]:
                raise ValueError(
                    f"the state is from a loader with {name}={state[name]}, but this one has "
                    f"{name}={own[name]}: resume with the same source and options"
                )
        cursor = Cursor(operator.index(state["epoch"]), operator.index(state["position"]))
        if cursor.epoch < 0 or not 0 <= cursor.position < self.order.length:
            raise ValueError(f"the state's {cursor} is not within {self.order.length} samples")
        self.order = dataclasses.replace(self.order, seed=operator.index(state["seed"]))
        self.received = self.upcoming = cursor
