"""Take measurements so that one's failure costs no other, and write each down at once.

A measurement appends one line of JSON, such as {"streaming": {"plate": {"ratio": 9.1}}}.
`collect.py` joins the lines.
"""

import gc
import json
import traceback

import torch


class Journal:
    def __init__(self):
        self.path = None  # the file that takes the lines
        self.failed = False
        self._names = []  # of the measurements under way, from the outermost in
        self._written = set()
        self._peaks = []  # reserved bytes, at every start and end of a measurement

    def measure(self, name, function, *arguments):
        """The dict that `function` returns, or its error. `function` may take measurements too."""
        self._note_peak()
        self._names.append(name)
        first = len(self._peaks)
        try:
            try:
                before = _reset_peak()
                result = function(*arguments)
            except Exception as error:  # time on a GPU is scarce, so the others still run
                traceback.print_exc()
                before, result, self.failed = None, {"error": repr(error)}, True
            self._note_peak()
            if peaks := self._peaks[first:]:
                result = result | {"peak_reserved_mb": round(max(peaks) / 1e6)}
            if before:
                result = result | {"reserved_before_mb": round(before / 1e6)}
            self._write(result)
        finally:
            self._names.pop()
        return result

    def _note_peak(self):
        if torch.cuda.is_initialized():
            self._peaks.append(torch.cuda.max_memory_reserved())

    def _write(self, result):
        """Without the entries that have their own lines."""
        self._written.add(names := tuple(self._names))
        entry = {key: value for key, value in result.items() if (*names, key) not in self._written}
        if not entry:
            return
        print(f"{' / '.join(names)}: {entry}", flush=True)
        for name in reversed(names):
            entry = {name: entry}
        if self.path:
            with self.path.open("a") as file:
                file.write(json.dumps(entry, default=str) + "\n")


def _reset_peak():
    """Give back what earlier measurements have freed. Return the bytes that stay reserved."""
    if not torch.cuda.is_initialized():
        return None
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


JOURNAL = Journal()
measure = JOURNAL.measure
