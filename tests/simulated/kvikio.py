"""kvikio as it behaves under real GPUDirect Storage: reads are queued on a stream."""

import contextlib
import os
import types

from tests.simulated.machine import memory_at


class FakeKvikio:
    CompatMode = types.SimpleNamespace(OFF="off")

    def __init__(self, machine):
        self.machine = machine
        self.compat_mode = False
        self.driver_loaded = True
        self.direct_io = True  # whether the file system can do it
        self.reads = []  # (device address, file offset, size)
        self.forced = False
        self.defaults = types.SimpleNamespace(
            is_compat_mode_preferred=lambda: self.compat_mode,
            set=self._set,
            get=lambda name: {"compat_mode": "off" if self.forced else "auto"}[name],
        )
        self.cufile_driver = types.SimpleNamespace(
            get=lambda name: {"is_gds_available": self.driver_loaded}[name]
        )

    @contextlib.contextmanager
    def _set(self, name, value):
        assert (name, value) == ("compat_mode", "off")
        self.forced = True
        try:
            yield
        finally:
            self.forced = False

    def CuFile(self, path, flags):
        assert flags == "r"
        if not os.path.exists(path) or (self.forced and not self.direct_io):
            raise RuntimeError(f"Unable to open file {path}")
        return _File(self, path)


class _File:
    def __init__(self, kvikio, path):
        self.kvikio, self.descriptor = kvikio, os.open(path, os.O_RDONLY)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.descriptor)
        self.descriptor = None

    def fileno(self):
        return self.descriptor

    def raw_read_async(self, buf, raw_stream, size=None, file_offset=0, dev_offset=0):
        machine, done = self.kvikio.machine, []
        address = buf.__cuda_array_interface__["data"][0] + dev_offset

        def run(_):
            if self.descriptor is None:
                raise machine.violation("a file was closed before its read had run")
            done.append(os.preadv(self.descriptor, [memory_at(address, size)], file_offset))

        def check_bytes_done():
            machine.block(moment)
            return done[0]

        moment = machine.enqueue(machine.stream_for_library(raw_stream), "kvikio read", run)
        machine.access(moment, address, size, write=True)
        self.kvikio.reads.append((address, file_offset, size))
        return types.SimpleNamespace(check_bytes_done=check_bytes_done)
