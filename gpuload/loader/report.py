"""What `loader.explain()` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuload.common.options import format_bytes
from gpuload.loader.reuse import ADVISED_RUN
from gpuload.reading.routes import Route

_IDLE_FRACTION = 0.05  # a loop that waits less than this is fed
_WASTEFUL = 2.5  # bytes decoded for each one delivered
_WORTH_A_RUN = 1.5  # times less decoding
_MANY_WAVES = 1.25  # for each read on the GPU
_HEADROOM = 1.05  # since batches differ in size


@dataclass
class Report:
    """Totals since the loader was made. Times but `gpu_seconds` are the host's."""

    device: str
    routes: list[Route] = field(default_factory=list)
    batches: int = 0
    samples: int = 0
    load_seconds: float = 0.0  # summed over batches, which overlap; it includes the next two
    plan_seconds: float = 0.0
    read_seconds: float = 0.0  # fetching and decoding
    transform_seconds: float = 0.0  # without the calls that compiled
    compile_seconds: float = 0.0
    compilations: int = 0
    waited_seconds: float = 0.0  # the loop spent asking for batches; it includes the last two times
    startup_seconds: float = 0.0  # of that, waiting for the very first to load
    loop_seconds: float = 0.0  # the loop spent in all
    decoded_bytes: int = 0
    delivered_bytes: int = 0
    missing_chunks: int = 0  # read as the fill value
    cache_hits: int | None = None  # None with no cache
    cache_misses: int | None = None
    failures: int = 0  # samples that gl.map has replaced
    local_saving: float | None = None  # the fraction of decoding that gl.sampler(local=) saves
    local_gain: float | None = (
        None  # without it: how many times less it would decode, if that binds
    )
    held_bytes: int = 0  # the most that it has held of decoded chunks
    wanted_memory: int = 0  # the `memory` that would hold all that it needs; 0 if it has enough
    user_code: bool = False  # a dataset or gl.map makes the samples
    route_reads: dict[str, int] = field(default_factory=dict)  # how many reads took each route
    gpu_seconds: float = 0.0  # that the GPU spent decoding, by its own clock
    gpu_waves: int = 0
    one_wave_bytes: int = 0  # the device_memory with which each read would be a single wave

    @property
    def route(self) -> str | None:
        """The name of the route, with "+" between several. None before anything was read."""
        return "+".join(route.name for route in self.routes) or None

    @property
    def route_shares(self) -> dict[str, float]:
        """The fraction of reads that took each route."""
        total = sum(self.route_reads.values())
        return {name: count / total for name, count in self.route_reads.items()}

    @property
    def amplification(self) -> float | None:
        """The bytes that were decoded for each one that was delivered."""
        return self.decoded_bytes / self.delivered_bytes if self.delivered_bytes else None

    @property
    def waited_share(self) -> float:
        """The fraction of its time that the loop waited, apart from starting up and compiling."""
        once = self.startup_seconds + self.compile_seconds
        return max(self.waited_seconds - once, 0) / max(self.loop_seconds - once, 1e-9)

    @property
    def bottleneck(self) -> str | None:
        """ "step", "transform" or "loading". None before two batches were delivered."""
        if self.batches < 2:
            return None
        if self.waited_share < _IDLE_FRACTION:
            return "step"
        waited = self.waited_seconds - self.startup_seconds - self.compile_seconds
        return "transform" if 2 * self.transform_seconds > waited else "loading"

    @property
    def decodes_too_much(self) -> bool:
        """Whether the loop waits for data, of which far more is decoded than delivered."""
        return self.bottleneck == "loading" and (self.amplification or 0) > _WASTEFUL

    @property
    def advice(self) -> str:
        """What to change to make the loop faster."""
        if self.bottleneck is None:
            return ""
        if self.bottleneck == "step" and self._gpu_reads:
            return "the loader keeps up, so try route='host', which leaves the GPU to your step"
        if self.bottleneck == "step":
            return "the loader keeps up, so only a faster training step helps"
        if self.bottleneck == "transform":
            uncompiled = "wrap it in T.compile if it is not"
            remedy = "crop before costly steps" if self.compilations else uncompiled
            return f"{remedy}, or run it on a GPU" if self.device == "cpu" else remedy
        if self.user_code and 2 * (self.plan_seconds + self.read_seconds) < self.load_seconds:
            return (
                "your own code makes the samples too slowly: raise threads= for a dataset or "
                "workers= in gl.map, and use gl.map(processes=True) if it holds the GIL"
            )
        if 2 * self.read_seconds < self.load_seconds:
            return "the fixed cost of a batch outweighs its reading: raise batch_size"
        return "; or ".join(self._reading_remedies())

    def _reading_remedies(self) -> Iterator[str]:
        if self.wanted_memory:
            yield self._room_for_chunks
        if (gain := self.local_gain or 0) > _WORTH_A_RUN:
            yield f"pass sampler=gl.sampler(local={ADVISED_RUN}) to decode {gain:.1f} times less"
        if self.decodes_too_much:
            yield "store chunks about as wide as a patch"
        if self._more_memory:
            yield self._more_memory
        host_reasons = [route.reason for route in self.routes if route.name == "host"]
        if host_reasons and self.device != "cpu" and not self.gpu_waves:
            yield f"decode on the GPU, which is not used since {host_reasons[0]}"
        if host_reasons and self.cache_hits is None:
            yield "pass cache='8GB' if the data nearly fits in memory"
        yield "use more cores" if host_reasons else "use faster storage"

    @property
    def _room_for_chunks(self) -> str:
        return (
            f"pass memory='{format_bytes(self.wanted_memory)}' to hold every chunk that is shared"
        )

    @property
    def _gpu_reads(self) -> int:
        return self.route_reads.get("gds", 0) + self.route_reads.get("staged", 0)

    @property
    def _more_memory(self) -> str:
        """Each wave has a fixed latency, so fewer take less of the GPU."""
        if self.gpu_waves < _MANY_WAVES * self._gpu_reads or not self.gpu_waves:
            return ""
        wanted = format_bytes(self.one_wave_bytes * _HEADROOM)
        return f"pass device_memory='{wanted}' to decode a read in one wave"

    def _route_lines(self) -> Iterator[str]:
        fractions = self.route_shares
        for route in self.routes:
            used = f", for {fractions[route.name]:.0%} of reads" if fractions else ""
            yield f"route: {route}{used}"
        if reads := self._gpu_reads:
            spent = f"{1000 * self.gpu_seconds / reads:.1f} ms in {self.gpu_waves / reads:.1f}"
            remedy = f"; {self._more_memory}" if self._more_memory else ""
            yield f"GPU decoding: {spent} waves for each read that it takes{remedy}"

    def _data_lines(self) -> Iterator[str]:
        if self.amplification is not None:
            yield f"read: {self.delivered_bytes / 1e6:,.1f} MB"
            yield f"decoded: {self.amplification:.1f} bytes for each byte read"
        if self.local_saving is not None and self.amplification is not None:
            yield f"local shuffle: saves {self.local_saving:.0%} of a full shuffle's decoding"
            remedy = f"; {self._room_for_chunks}" if self.wanted_memory else ""
            yield f"held: up to {format_bytes(self.held_bytes)} of decoded chunks{remedy}"
        if self.cache_hits is not None:
            yield f"cache: {self.cache_hits:,} hits, {self.cache_misses:,} misses"
        if self.missing_chunks:
            yield f"missing: {self.missing_chunks:,} chunks were read as the fill value"
        if self.failures:
            yield f"failures: {self.failures:,} samples were replaced"

    def _time_lines(self) -> Iterator[str]:
        stages = f" (planning {self.plan_seconds:.2f} s, reading {self.read_seconds:.2f} s)"
        yield f"delivered: {self.samples:,} samples in {self.batches:,} batches"
        yield f"loading: {self.load_seconds:.2f} s{stages if self.delivered_bytes else ''}"
        yield f"transform: {self.transform_seconds:.2f} s"
        yield f"compilations: {self.compilations}, in {self.compile_seconds:.1f} s"
        if self.bottleneck is not None:
            yield f"the loop waited {self.waited_share:.0%} of its time, once started"
            yield f"bottleneck: {self.bottleneck}. To go faster: {self.advice}"

    def __repr__(self) -> str:
        lines = [f"device: {self.device}", *self._route_lines(), *self._data_lines()]
        lines += self._time_lines() if self.batches else ["no batch has been delivered yet"]
        return "\n".join(lines)
