"""kvikio and the cuFile driver under it. Reads are lazy, and keep neither file nor buffer alive."""

import contextlib
import os
import types
import weakref

from tests.simulated.machine import memory_at


class FakeKvikio:
    CompatMode = types.SimpleNamespace(OFF="off")

    def __init__(self, machine):
        self.machine = machine
        self.compat_mode = False
        self.driver_loaded = True  # nvidia-fs
        self.driver_open = False
        self.direct_io = True  # whether the file system can do it
        self.can_register = True
        self.forced = False  # as by KVIKIO_COMPAT_MODE=OFF
        self.opened = []  # paths
        self.reads = []  # (address, file offset, size)
        self.cufile = types.SimpleNamespace(reads=[], registered={})  # what went on to cuFile
        self.defaults = types.SimpleNamespace(
            is_compat_mode_preferred=lambda: self.compat_mode,
            set=self._set,
            get=lambda name: {"compat_mode": "off" if self.forced else "auto"}[name],
        )
        self.cufile_driver = types.SimpleNamespace(
            initialize=lambda: setattr(self, "driver_open", True),
            get=lambda name: {"is_gds_available": self.driver_loaded and self.driver_open}[name],
        )

    @contextlib.contextmanager
    def _set(self, name, value):
        assert (name, value) == ("compat_mode", "off")
        before, self.forced = self.forced, True
        try:
            yield
        finally:
            self.forced = before

    def CuFile(self, path, flags):
        assert flags == "r"
        if not os.path.exists(path) or (self.forced and not self.direct_io):
            raise RuntimeError(f"Unable to open file {path}")
        self.opened.append(path)
        return _File(self, path)

    def memory_register(self, tensor):
        if not self.can_register:
            raise RuntimeError("cuFile error: GPU memory pinning failed")
        if tensor.data_ptr() in self.cufile.registered:
            raise self.machine.violation("memory is registered twice")
        self.cufile.registered[tensor.data_ptr()] = tensor.nbytes

    def memory_deregister(self, tensor):
        del self.cufile.registered[tensor.data_ptr()]


class _File:
    def __init__(self, kvikio, path):
        self.kvikio, self.descriptor = kvikio, os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def fileno(self):
        return self.descriptor

    def _reading(self, address, size, offset):
        machine, close, descriptor = self.kvikio.machine, self.close, self.descriptor
        self.kvikio.reads.append((address, offset, size))

        def read():
            if not close.alive:
                raise machine.violation("a file was closed before its read had run")
            return os.preadv(descriptor, [memory_at(address, size)], offset)

        return read

    def pread(self, buf, size, file_offset, task_size):
        if hasattr(buf, "__cuda_array_interface__"):
            raise self.kvikio.machine.violation("pread to a GPU waits for the default stream")
        assert size <= min(task_size, buf.nbytes)
        return types.SimpleNamespace(get=self._reading(buf.ctypes.data, size, file_offset))

    def raw_read_async(self, buf, raw_stream, size=None, file_offset=0, dev_offset=0):
        kvikio, machine, done = self.kvikio, self.kvikio.machine, []
        if kvikio.compat_mode or not kvikio.direct_io:
            raise machine.violation("compatibility mode copies behind the default stream")
        base = buf.__cuda_array_interface__["data"][0]
        if dev_offset and dev_offset + size > kvikio.cufile.registered.get(base, 0):
            raise machine.violation("cuFile takes an offset only into a registered buffer")
        read = self._reading(base + dev_offset, size, file_offset)
        kvikio.cufile.reads.append(kvikio.reads[-1])

        def check_bytes_done():
            machine.block(moment)
            return done[0]

        stream = machine.stream_for_library(raw_stream)
        moment = machine.enqueue(stream, "kvikio read", lambda _: done.append(read()))
        machine.access(moment, base + dev_offset, size, write=True)
        return types.SimpleNamespace(check_bytes_done=check_bytes_done)
