"""A program is a compiled pipeline as plain data. It is kept on disk, inside Inductor's cache.

A file is a SHA-256 checksum and then a program. The checksum also covers the key, so a file that
is corrupted, or that has another program's name, counts as absent.
"""

import contextlib
import hashlib
import io
import math
import uuid
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import torch

from gpuload.errors import FallbackWarning
from gpuload.runtime.private import private_folder
from gpuload.transforms.compiling.caches import inductor_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Program(NamedTuple):
    """Inductor's code for a pipeline.

    The source defines `call([batch_size, keys, numbers, *entries])`, which returns tensors.
    """

    source: str
    constants: dict[str, torch.Tensor]  # global variables that the source expects
    libraries: list[bytes]  # on a CPU, the machine code of each of the source's C++ kernels
    reads: list[Hashable]  # the names of the entries that `call` takes
    # For each entry of the result, its name and where it comes from: ("output", a position in what
    # `call` returns) or ("input", an entry's name). The name None stands for a bare tensor.
    results: list[tuple[Hashable, tuple[str, Hashable]]]
    # What the code assumes of the batch size, as an expression. On a GPU it has 32-bit indices
    # wherever they suffice for the first batch, and a far larger batch then needs other code.
    condition: str
    scratch: int = 0  # on a CPU, the bytes of temporaries for each sample; see `parts.py`

    def accepts(self, size: int) -> bool:
        return bool(eval(self.condition, {"L": {"t0": size}, "math": math, "torch": torch}))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def find(key: str, size: int) -> Program | None:
    """An intact program under this key that accepts the batch size."""
    # `save` will report an error.
    with contextlib.suppress(OSError), private_folder(inductor_folder()) as folder:
        for path in sorted(folder.glob(f"{key}-*.program")):
            data = path.read_bytes()
            checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == _checksum(key, content):
                program = Program(*torch.load(io.BytesIO(content), weights_only=True))
                if program.accepts(size):
                    return program
    return None


def save(key: str, program: Program) -> None:
    """Other processes see the whole file or none of it."""
    buffer = io.BytesIO()
    torch.save(tuple(program), buffer)
    content = buffer.getvalue()
    variant = hashlib.sha256(program.condition.encode()).hexdigest()[:16]
    try:
        with private_folder(inductor_folder()) as folder:
            temporary = folder / f"{uuid.uuid4().hex}.temporary"
            try:
                temporary.write_bytes(_checksum(key, content) + content)
                temporary.replace(folder / f"{key}-{variant}.program")
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        problem = "the compiled transform cannot be saved, so the next process compiles it again"
        remedy = "Set TORCHINDUCTOR_CACHE_DIR to a folder of your own"
        warnings.warn(f"{problem}: {error}. {remedy}", FallbackWarning, stacklevel=2)
