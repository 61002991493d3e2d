"""How much memory torch's caching allocator would reserve, apart from its rounding of sizes.

It takes memory from the driver in segments, each of which serves one stream for ever. A request
gets the front of the smallest free run that holds it, and otherwise a new segment.
"""

import dataclasses


@dataclasses.dataclass(eq=False)
class Segment:
    stream: object
    nbytes: int
    used: dict = dataclasses.field(default_factory=dict)  # the size at each offset

    def free_runs(self):
        offset = 0
        for start, nbytes in [*sorted(self.used.items()), (self.nbytes, 0)]:
            yield start - offset, offset
            offset = start + nbytes


class Allocator:
    def __init__(self):
        self.segments = []
        self.capacity = 1 << 34
        self.peak_reserved = 0
        self.failures = 0

    @property
    def reserved(self):
        return sum(segment.nbytes for segment in self.segments)

    def take(self, nbytes, stream):
        """A segment and an offset, or None if the card is full even without idle segments."""
        own = [segment for segment in self.segments if segment.stream is stream]
        runs = [(n, offset, s) for s in own for n, offset in s.free_runs() if n >= nbytes]
        if runs:
            _, offset, segment = min(runs, key=lambda run: run[0])
        else:
            if self.reserved + nbytes > self.capacity:
                self.empty_cache()
            if self.reserved + nbytes > self.capacity:
                self.failures += 1
                return None
            self.segments.append(segment := Segment(stream, nbytes))
            self.peak_reserved, offset = max(self.peak_reserved, self.reserved), 0
        segment.used[offset] = nbytes
        return segment, offset

    def give_back(self, segment, offset):
        del segment.used[offset]

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if segment.used]
