"""The places where a test can run an op: real devices, and other kernels on the CPU device."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.kernel_server.client import RemoteLibrary
from xfused import registry
from xfused._binding import supported_instruction_sets
from xfused.backends import cpu
from xfused.backends.native.library import Library

ROOT = Path(__file__).parent.parent
EMULATOR_FILE = "tests/cuda_shim/libxfused_cuda_emulated.so"
EMULATOR = ROOT / "build/native" / EMULATOR_FILE
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16")


class EmulatedCuda(Library):
    is_cuda = True


@contextmanager
def kernels_restored():
    """Undoes registrations."""
    for device in registry.devices():
        registry.load_backend(device)
    kernels, backends = dict(registry.kernels), dict(registry.backends)
    try:
        yield
    finally:
        for table, saved in ((registry.kernels, kernels), (registry.backends, backends)):
            table.clear()
            table.update(saved)
        registry.forget_routes()


@dataclass(frozen=True)
class Target:
    name: str  # "cpu", "cpu-avx2", "cuda", "cuda-emulated", "xla", or a plug-in's device

    def __str__(self):
        return self.name

    @property
    def group(self):
        """The name in --device that chooses it, besides its own."""
        return "cpu" if self.instruction_set else self.name

    @property
    def device(self):
        """Where its tensors live."""
        return "cpu" if self.is_emulated or self.instruction_set else self.name

    @property
    def is_emulated(self):
        return self.name == "cuda-emulated"

    @property
    def instruction_set(self):
        return self.name.removeprefix("cpu-") if self.name.startswith("cpu-") else None

    @functools.cache  # noqa: B019
    def absence(self):
        if self.is_emulated:
            return "" if EMULATOR.exists() else "the CUDA emulator is not built; run `make build`"
        backend = registry.load_backend(self.device)
        reason = backend.absence() or backend.failure
        if not reason and self.instruction_set not in (None, *cpu.instruction_sets()):
            return f"{self.instruction_set} is not built, or this processor lacks it"
        return reason

    @contextmanager
    def active(self):
        if self.name == self.device:
            yield
            return
        with kernels_restored():
            self._library().register("cpu", override=True)
            yield

    @functools.cache  # noqa: B019
    def _library(self):
        return EmulatedCuda(EMULATOR) if self.is_emulated else cpu.CpuLibrary(self.instruction_set)


@dataclass(frozen=True)
class RemoteTarget(Target):
    """Kernels in another process: built with sanitizers, or for a processor that QEMU emulates."""

    build: str
    library: str
    launcher: tuple[str, ...] = ()
    needs: str | None = None  # an instruction set
    device = "cpu"

    @property
    def group(self):
        return self.name.partition("-")[0]

    @functools.cache  # noqa: B019
    def absence(self):
        if self.needs not in (None, *supported_instruction_sets()):
            return f"this processor lacks {self.needs}"
        return ""

    @functools.cache  # noqa: B019
    def _library(self):
        folder = ROOT / "build" / self.build
        command = [*self.launcher, folder / "tests/kernel_server/server", folder / self.library]
        return RemoteLibrary(command, is_cuda=self.library == EMULATOR_FILE)


def remote_targets():
    """They run only when their group is named: `make test-sanitized` and `make test-qemu`."""
    baseline = "libxfused_cpu_baseline.so"
    return [
        *(
            RemoteTarget(f"sanitized-{name}", "sanitized", f"libxfused_cpu_{name}.so", needs=name)
            for name in INSTRUCTION_SETS
        ),
        RemoteTarget("sanitized-cuda", "sanitized", EMULATOR_FILE),
        RemoteTarget("qemu-arm", "arm", baseline, ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")),
        RemoteTarget("qemu-sse2", "native", baseline, ("qemu-x86_64", "-cpu", "qemu64")),
    ]


def device_targets():
    return [*map(Target, registry.devices()), Target("cuda-emulated")]


def other_instruction_sets():
    """All but the one that the "cpu" target already covers."""
    in_use = None if Target("cpu").absence() else cpu.instruction_set()
    return [Target(f"cpu-{name}") for name in INSTRUCTION_SETS if name != in_use]
