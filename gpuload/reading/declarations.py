"""C and CUDA source, and the structs and enums that it declares.

Python takes these from the source instead of repeating them, so the two cannot drift apart.
"""

import functools
import re
from importlib import resources

from gpuload.common.lazy import lazy_property


class Declarations:
    """The files of one folder, joined in the given order."""

    def __init__(self, package: str, folder: str, names: tuple[str, ...]) -> None:
        self._package, self._folder, self._names = package, folder, names
        self.fields = functools.cache(self._fields)
        self.enum = functools.cache(self._enum)

    @lazy_property
    def text(self) -> str:
        folder = resources.files(self._package) / self._folder
        return "\n".join((folder / name).read_text(encoding="utf-8") for name in self._names)

    def find(self, pattern: str) -> str:
        """The first group of the first match, outside comments."""
        match = re.search(pattern, re.sub(r"//.*", "", self.text), re.DOTALL)
        if match is None:
            raise LookupError(f"the source in {self._folder}/ declares nothing like {pattern}")
        return match[1]

    def _fields(self, struct: str) -> tuple[str, ...]:
        body = self.find(rf"struct {struct} {{(.*?)}}")
        body = re.sub(r"\(\*(\w+)\)\([^)]*\)", r" \1", body)  # a function pointer's name alone
        return tuple(re.findall(r"(\w+)[,;]", body))

    def _enum(self, name: str) -> dict[str, int]:
        pairs = re.findall(r"(\w+) = (\d+)", self.find(rf"enum {name} {{(.*?)}}"))
        return {key: int(value) for key, value in pairs}
