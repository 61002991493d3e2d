"""Where a loader stands in its order, and how that is saved."""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpuload.sampling.batching import Cursor, RankOrder
from gpuload.sampling.local import LocalOrder

STATE_VERSION = 1
_REQUIRED = ("version", "length", "shuffle", "seed", "epoch", "position")
_NAMED_BY_USERS = (".fields", ".views", ".offsets", ".within")  # here the names must agree too


class Sampler:
    """`loader.sampler`. Training frameworks call its `set_epoch`."""

    def __init__(
        self,
        order: RankOrder,
        settings: dict[str, Any],
        identity: Callable[[], Any],
        details: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self.order = order
        self._settings = settings
        self._identity = identity
        self._details = details
        self.received = Cursor(0, 0)  # just past the last batch that the loop got
        self.upcoming = Cursor(0, 0)  # where the next iterator starts

    @functools.cached_property
    def _fixed(self) -> str:
        """What a state must have in common with this loader. As text, each copy is a fresh one."""
        return json.dumps(self._settings | {"source": self._identity(), "details": self._details()})

    def reorder(self, order: RankOrder, settings: dict[str, Any]) -> None:
        """Keep the position, in an order for other ranks."""
        state = self.state_dict() | {"seed": order.seed}
        self.order = order
        self._settings = settings
        del self._fixed
        if self.received != (0, 0):
            upcoming = self.upcoming
            self.load_state_dict(state)
            self.upcoming = upcoming

    def delivered(self, epoch: int, after: Cursor) -> None:
        self.received = after
        self.upcoming = Cursor(epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        """Start the next iterator at this epoch. A position just loaded within it is kept."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch={epoch} must not be negative")
        if epoch != self.upcoming.epoch:
            self.upcoming = Cursor(int(epoch), 0)
        self.received = self.upcoming

    def state_dict(self) -> dict[str, Any]:
        position = {"seed": self.order.seed, **self.received._asdict()}
        state = {"version": STATE_VERSION, **position, **json.loads(self._fixed)}
        if open_runs := self.open_runs(self.received.epoch):
            state["sampler"]["open_runs"] = open_runs
        return state

    def open_runs(self, epoch: int) -> int | None:
        order = self.order.order_in(epoch)
        return order.lanes.total if isinstance(order, LocalOrder) else None

    def keep_open_runs(self, epoch: int, count: int | None) -> None:
        """Finish an epoch in the order that it began in. A state that has no count had one run."""
        if isinstance(order := self.order.global_order, LocalOrder):
            begun = order.with_open_runs(1 if count is None else operator.index(count))
            self.order = dataclasses.replace(self.order, resumed=(epoch, begun))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        self._check_compatible(state, strict)
        cursor = Cursor(operator.index(state["epoch"]), operator.index(state["position"]))
        aligned = cursor.position % (state.get("global_batch_size") or 1) == 0
        if cursor.epoch < 0 or not 0 <= cursor.position < self.order.length or not aligned:
            raise ValueError(
                f"the state's {cursor} is not a step within {self.order.length} samples"
            )
        seed = operator.index(state["seed"])
        self.keep_open_runs(cursor.epoch, (state.get("sampler") or {}).get("open_runs"))
        self.order = dataclasses.replace(self.order, seed=seed)
        self.received = self.upcoming = cursor

    def _check_compatible(self, state: Mapping[str, Any], strict: bool) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"a state is the dict from state_dict(), not a {type(state).__name__}")
        if state.get("version", STATE_VERSION) != STATE_VERSION:
            raise ValueError(
                f"the state has version {state['version']}, but this gpuload reads only "
                f"{STATE_VERSION}: upgrade gpuload"
            )
        if absent := [name for name in _REQUIRED if name not in state]:
            raise ValueError(f"this is not a loader's state: it lacks {absent}")
        own = json.loads(self._fixed)
        if isinstance(rule := state.get("sampler"), Mapping):
            state = {**state, "sampler": {n: v for n, v in rule.items() if n != "open_runs"}}
        for name in ("length", "shuffle", "sampler"):
            if state.get(name) != own.get(name):
                raise ValueError(
                    f"the state is from a loader with {name}={state.get(name)}, but this one has "
                    f"{name}={own.get(name)}: resume with the same source and options"
                )
        if (size := state.get("global_batch_size")) != own.get("global_batch_size"):
            raise ValueError(
                f"this sampler forms whole batches, so it needs the state's global batch size of "
                f"{size}, but batch_size × world_size is {own.get('global_batch_size')}"
            )
        found = list(_differences("source", state.get("source", {}), own["source"]))
        saved = state.get("details", {})
        if names := [
            name
            for name, value in own.get("details", {}).items()
            if saved.get(name, value) != value
        ]:
            found.append(f"its {' and '.join(names)} differ")
        if strict and found:
            raise ValueError(
                f"the state is from other data: {'; '.join(found[:3])}. If you mean to go "
                "on with this data, pass strict=False"
            )


def _differences(path: str, saved: Any, own: Any) -> Iterator[str]:
    """Only what both descriptions have is compared, so that a later release may say more."""
    if not (isinstance(saved, dict) and isinstance(own, dict)):
        if saved != own:
            yield f"{path} is {saved!r} there and {own!r} here"
    elif path.endswith(_NAMED_BY_USERS) and saved.keys() != own.keys():
        yield f"{path} has {list(saved)} there and {list(own)} here"
    else:
        for name in (name for name in saved if name in own):
            yield from _differences(f"{path}.{name}", saved[name], own[name])
