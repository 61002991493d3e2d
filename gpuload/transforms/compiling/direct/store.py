"""A program is a compiled pipeline as plain data. It is kept on disk, inside Inductor's cache.

A file is a SHA-256 checksum and then a program. The checksum also covers the key, so a file that
is corrupted, or that has another program's name, counts as absent.
"""

import contextlib
import getpass
import hashlib
import io
import math
import os
import tempfile
import uuid
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload.errors import FallbackWarning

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


def inductor_folder() -> Path:
    """Inductor's cache, found without importing it."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    default = Path(tempfile.gettempdir(), f"torchinductor_{user}")
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _private_folder() -> Path:
    """Programs are code that will be run, so nobody else may be able to put one here."""
    folder = inductor_folder() / f"gpuload-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def find(key: str, size: int) -> Program | None:
    """An intact program under this key that accepts the batch size."""
    with contextlib.suppress(OSError):  # `save` will report it
        for path in sorted(_private_folder().glob(f"{key}-*.program")):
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
        path = _private_folder() / f"{key}-{variant}.program"
        temporary = path.with_name(f"{uuid.uuid4().hex}.temporary")
        try:
            temporary.write_bytes(_checksum(key, content) + content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        problem = "the compiled transform cannot be saved, so the next process compiles it again"
        remedy = "Set TORCHINDUCTOR_CACHE_DIR to a folder of your own"
        warnings.warn(f"{problem}: {error}. {remedy}", FallbackWarning, stacklevel=2)
