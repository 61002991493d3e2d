"""One line of `gpuload check`."""

from dataclasses import dataclass, field
from typing import Literal

from gpuload.common.terminal import printable


@dataclass
class Finding:
    name: str
    status: Literal["ok", "missing", "skipped", "failed"]  # only "failed" is a fault
    detail: str
    remedy: str | None = None
    figures: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        line = f"{self.status:8} {self.name:20} {printable(self.detail)}"
        return f"{line}\n{'':29} remedy: {printable(self.remedy)}" if self.remedy else line
