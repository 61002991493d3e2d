"""pyarrow's modules, each imported at its first use. Dicts and pandas frames work without them."""

from typing import Any

from gpuload.common.optional import require


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(require(self._module, "read tables"), name)


pa = _LazyModule("pyarrow")
pc = _LazyModule("pyarrow.compute")
pa_csv = _LazyModule("pyarrow.csv")
pa_parquet = _LazyModule("pyarrow.parquet")
