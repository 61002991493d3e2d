"""What `loader.explain()` returns."""

from dataclasses import dataclass, field

from gpuload.reading.routes import Route


@dataclass
class Report:
    """Totals since the loader was made. Times are the host's, so they leave out queued GPU work."""

    device: str
    routes: list[Route] = field(default_factory=list)
    batches: int = 0
    samples: int = 0
    load_seconds: float = 0.0  # in the background thread
    transform_seconds: float = 0.0  # includes compilation
    waited_seconds: float = 0.0  # the loop spent asking for batches
    loop_seconds: float = 0.0  # the loop spent in all
    decoded_bytes: int = 0
    delivered_bytes: int = 0
    missing_chunks: int = 0  # read as the fill value

    @property
    def route(self) -> str | None:
        """The name of the route, with "+" between several. None before anything was read."""
        return "+".join(route.name for route in self.routes) or None

    def __repr__(self) -> str:
        lines = [f"device: {self.device}", *[f"route: {route}" for route in self.routes]]
        if self.delivered_bytes:
            ratio = self.decoded_bytes / self.delivered_bytes
            lines.append(f"read: {self.delivered_bytes / 1e6:,.1f} MB")
            lines.append(f"decoded: {ratio:.1f} bytes for each byte read")
        if self.missing_chunks:
            lines.append(f"missing: {self.missing_chunks:,} chunks were read as the fill value")
        if not self.batches:
            return "\n".join([*lines, "no batch has been delivered yet"])
        return "\n".join(
            [
                *lines,
                f"delivered: {self.samples:,} samples in {self.batches:,} batches",
                f"loading: {self.load_seconds:.2f} s, transform: {self.transform_seconds:.2f} s",
                f"the loop waited {self.waited_seconds / self.loop_seconds:.0%} of its time",
            ]
        )
