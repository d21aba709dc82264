"""A kernel library that lives in another process. server.cpp is the other end."""

import ctypes
import struct
import subprocess
import tempfile

import torch

from xfused.backends.native.library import Library
from xfused.backends.native.plan import DTYPE_CODES, MAX_DIMS

OUTCOME = struct.Struct("i256s")
ERRORS = [None, IndexError, ZeroDivisionError, MemoryError, RuntimeError]  # Status in abi.h
POISON = 0xFF  # a NaN in every float


def _integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _launch_message(launch, place_of):
    function, operands, scalars = launch
    message = _integers(1, function, len(operands))
    for slot, offset, dtype, shape, strides in operands:
        storage, start = place_of(slot) if slot >= 0 else (-1, 0)
        padding = [0] * (MAX_DIMS - len(shape))
        message += _integers(storage, start + offset) + struct.pack("2i", dtype, len(shape))
        message += _integers(*shape, *padding, *strides, *padding)
    pairs = [struct.pack("qd", value if isinstance(value, int) else 0, value) for value in scalars]
    return message + _integers(len(scalars)) + b"".join(pairs)


class RemoteLibrary(Library):
    def __init__(self, command, is_cuda):
        self.command, self.is_cuda = command, is_cuda
        dtypes = {str(code): dtype for dtype, code in DTYPE_CODES.items()}
        listed = (entry.split(":") for entry in self._start().split())
        self.functions = {(name, dtypes[code]): at for at, (name, code) in enumerate(listed)}

    def _start(self):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipe = subprocess.PIPE
        self.server = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=self.errors)
        return self.server.stdout.readline().decode() or self._report_death(restart=False)

    def _report_death(self, restart=True):
        status = self.server.wait()
        self.errors.seek(0)
        report = self.errors.read()[:4000]
        if restart:
            self._start()
        raise AssertionError(f"the kernel server ended with status {status}:\n{report}")

    def _exchange(self, message, reply_bytes):
        self.server.stdin.write(message)
        self.server.stdin.flush()
        reply = self.server.stdout.read(reply_bytes)
        return reply if len(reply) == reply_bytes else self._report_death()

    def replay(self, recording, device):
        def run(args):
            allocated = [allocate() for allocate in recording.allocators]
            for tensor in allocated:
                tensor.untyped_storage().fill_(POISON)
            slots = [*args, *allocated]
            self._run(recording, slots)
            torch.autograd.graph.increment_version([slots[slot] for slot in recording.written])
            results = tuple(slots[slot] for slot in recording.results)
            return results[0] if recording.single else results or None

        return run

    def _run(self, recording, slots):
        storages = [slot.untyped_storage() for slot in slots if isinstance(slot, torch.Tensor)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}

        def place_of(slot):
            tensor = slots[slot]
            storage = list(sizes).index(tensor.untyped_storage().data_ptr())
            return storage, tensor.storage_offset() * tensor.itemsize

        blocks = (
            _integers(size) + ctypes.string_at(address, size) for address, size in sizes.items()
        )
        self._exchange(_integers(len(sizes)) + b"".join(blocks), 0)
        status = 0
        for launch in recording.launches:
            reply = self._exchange(_launch_message(launch, place_of), OUTCOME.size)
            status, text = OUTCOME.unpack(reply)
            if status:
                break
        self._exchange(b"" if status else _integers(0), 0)
        for address, size in sizes.items():
            ctypes.memmove(address, self._exchange(b"", size), size)
        if status:
            message = text.partition(b"\0")[0].decode()
            raise ERRORS[status](f"{recording.op}: {message}")
