"""Reach the bytes of an open zarr store."""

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
from gpuload.storage.remote import Client, RemotePath, Reply
from gpuload.storage.urls import without_secrets


def location_of(where: object) -> object:
    """Where a zarr array, group or store lies. Anything else comes back as it is."""
    if isinstance(where, zarr.Array | zarr.Group):
        return _store_location(where.store, where.path)
    return _store_location(where, "") if isinstance(where, Store) else where


def _store_location(store: Store, path: str) -> Location:
    root: Location
    if type(store) is LocalStore:
        root = LocalPath(os.path.abspath(store.root))
    elif type(store) is ZipStore and store.read_only:  # one being written has no directory yet
        root = ZipPath(LocalPath(os.path.abspath(store.path)))
    else:
        root = RemotePath(_StoreClient(store), "")
    return root / path if path else root


class _StoreClient(Client):
    def __init__(self, store: Store) -> None:
        self._store = store
        self.name = without_secrets(str(store)).rstrip("/")

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        try:
            return sync(self._get(key, offset, nbytes))
        except FileNotFoundError:
            return None
        except Exception as error:  # each store has its own exception types
            reason = without_secrets(repr(error))
            raise ReadError(f"{self.name_of(key)} cannot be read: {reason}") from None

    async def _get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        size = request = None
        if nbytes is not None and (size := await self._store.getsize(key)):
            offset = max(size + offset, 0) if offset < 0 else offset
            request = RangeByteRequest(offset, min(offset + nbytes, size))
        buffer = await self._store.get(key, cpu.buffer_prototype, request)
        if buffer is None:
            return None
        data = buffer.as_numpy_array().view(np.uint8)
        whole = not size or len(data) == size
        return Reply(data, 0 if whole else offset, size or len(data))

    def children(self, key: str) -> list[str] | None:
        async def names() -> list[str]:
            return sorted([name async for name in self._store.list_dir(key)])

        return sync(names()) if self._store.supports_listing else None
