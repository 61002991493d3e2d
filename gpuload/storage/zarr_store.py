"""Reach the bytes of a store that the user has opened with zarr-python."""

import os

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, Store
from zarr.core.buffer import cpu
from zarr.core.sync import sync
from zarr.storage import LocalStore, ZipStore

from gpuload.errors import ReadError
from gpuload.storage.archive import ZipPath
from gpuload.storage.location import LocalPath, Location
from gpuload.storage.paths import without_secrets
from gpuload.storage.remote import Client, KeyRefused, RemotePath, Reply


def location_of(where: object) -> Location | None:
    """Where a zarr array, group or store lies. None for anything else."""
    if isinstance(where, zarr.Array | zarr.Group):
        root = _root_of(where.store)
        return root / where.path if where.path else root
    return _root_of(where) if isinstance(where, Store) else None


def _root_of(store: Store) -> Location:
    if type(store) is LocalStore:
        return LocalPath(os.path.abspath(store.root))
    if type(store) is ZipStore and store.read_only:  # one being written has no directory yet
        return ZipPath(LocalPath(os.path.abspath(store.path)))
    return RemotePath(_StoreClient(store), "")


class _StoreClient(Client):
    def __init__(self, store: Store) -> None:
        self._store = store
        self.name = without_secrets(str(store)).rstrip("/")

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        try:
            return sync(self._get(key, offset, nbytes))
        except Exception as error:  # each store has its own exception types
            refused = isinstance(error, LookupError | ValueError)
            if refused and key.endswith("/zarr.json"):  # only looked for, in case it is zarr v3
                return None
            kind = KeyRefused if refused else ReadError
            reason = without_secrets(repr(error))
            raise kind(f"{self.name_of(key)} cannot be read: {reason}") from None

    async def _size(self, key: str) -> int | None:
        """None if it is unknown. Only `Store.get` can tell that a file is absent."""
        if type(self._store).getsize is Store.getsize:
            return None  # it would fetch the whole file, and such a store may not serve ranges
        try:
            return await self._store.getsize(key)
        except FileNotFoundError:  # fsspec raises this for any HTTP status
            return None

    async def _get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        size = request = None
        if nbytes is not None and (size := await self._size(key)):
            offset = max(size + offset, 0) if offset < 0 else offset
            request = RangeByteRequest(offset, min(offset + max(nbytes, 1), size))
        buffer = await self._store.get(key, cpu.buffer_prototype, request)
        if buffer is None:
            return None
        data = buffer.as_numpy_array().view(np.uint8)
        is_whole = not size or len(data) == size
        return Reply(data, 0 if is_whole else offset, size or len(data))

    def children(self, key: str) -> list[str] | None:
        async def names() -> list[str]:
            return sorted([name async for name in self._store.list_dir(key)])

        return sync(names()) if self._store.supports_listing else None
