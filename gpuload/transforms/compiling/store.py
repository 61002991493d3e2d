"""Keep programs on disk, in a folder of Inductor's cache.

A file is a SHA-256 checksum and then a program. The checksum also covers the key, so a file that
is damaged, or that has another program's name, counts as absent.
"""

import contextlib
import getpass
import hashlib
import io
import os
import tempfile
import uuid
import warnings
from pathlib import Path

import torch

from gpuload.errors import FallbackWarning
from gpuload.transforms.compiling.program import Program

_CHECKSUM_BYTES = hashlib.sha256().digest_size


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


def _own_folder() -> Path:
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
        for path in sorted(_own_folder().glob(f"{key}-*.program")):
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
        path = _own_folder() / f"{key}-{variant}.program"
        draft = path.with_name(f"{uuid.uuid4().hex}.draft")
        try:
            draft.write_bytes(_checksum(key, content) + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"the compiled transform cannot be saved, so the next process will compile it again: "
            f"{error}. Set TORCHINDUCTOR_CACHE_DIR to a folder of your own",
            FallbackWarning,
            stacklevel=2,
        )
