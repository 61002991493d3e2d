"""cuFile, and the two driver calls that go with it, as C functions for the core's threads.

A read is in no stream's order, and has landed when it returns.
"""

import ctypes
import fcntl
import os
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_ssize_t, c_void_p

from tests.simulated.machine import memory_at

INVALID = 5022


class Descriptor(ctypes.Structure):
    _fields_ = (("type", c_int), ("fd", c_int64), ("operations", c_void_p))


class FakeCufile:
    def __init__(self, machine):
        self.machine = machine
        self.reads = []  # (device address, file offset, size)
        self.handles = set()
        self._contexts = {}  # by thread
        self._streams = {}  # by GPU
        self.cuCtxSetCurrent = CFUNCTYPE(c_int, c_void_p)(self._set_context)
        # The real one returns two ints in a struct, which travel as one 64-bit number does.
        register = CFUNCTYPE(c_int64, POINTER(c_void_p), POINTER(Descriptor))
        self.cuFileHandleRegister = register(self._register)
        read = CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t, c_int64, c_int64)
        self.cuFileRead = read(self._read)
        self.cuFileHandleDeregister = CFUNCTYPE(None, c_void_p)(self._deregister)

    def cuCtxGetCurrent(self, context):
        context[0] = 1 + self.machine.thread.context
        return 0

    def _set_context(self, context):
        self._contexts[threading.get_native_id()] = context - 1
        return 0

    def _register(self, handle, described):
        descriptor = c_int(described[0].fd).value
        if described[0].type != 1 or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            self.machine.violation("cuFile takes only a descriptor that was opened with O_DIRECT")
        if not self.machine.kvikio.direct_io:
            return INVALID
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # cuFile serves unaligned reads too
        handle[0] = descriptor
        self.handles.add(descriptor)
        return 0

    def _deregister(self, handle):
        self.handles.remove(handle)

    def _read(self, handle, address, nbytes, offset, address_offset):
        machine, gpu = self.machine, self._contexts.get(threading.get_native_id())
        if handle not in self.handles or gpu is None or address_offset:
            machine.violation("cuFileRead needs a registered file, a context, and no device offset")
            return -INVALID
        with machine.lock:
            if gpu not in self._streams:  # nothing else is queued on it, and nothing waits for it
                self._streams[gpu] = machine.new_stream(gpu)
            moment = machine.enqueue(self._streams[gpu], "cuFile read")
            try:
                machine.access(moment, address, nbytes, write=True)
            except AssertionError:
                return -INVALID
            machine.block(moment)
            self.reads.append((address, offset, nbytes))
            return os.preadv(handle, [memory_at(address, nbytes)], offset)
