"""Finding the engines at start-up, and choosing between them for each request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from gaussnode.engines.plain import PlainEngine
from gaussnode.engines.protocol import Device
from gaussnode.errors import refusal

Preference = Literal["auto", "cpu", "gpu"]

# The model behind `auto`, in seconds. The GPU's figures are nominal ones for a data-centre card.
CPU_OPERATION = 1.5e-11
GPU_OPERATION = 4e-13
GPU_LAUNCH = 1e-5
GPU_NUMBER_MOVED = 1e-9
# Threads share memory and the GIL, so n of them are about n to this power times as fast as one.
THREAD_SCALING = 0.65


class GpuDevice(Device, Protocol):
    def is_healthy(self) -> bool: ...

    def release_memory(self) -> None: ...


@dataclass
class Engines:
    cpu: PlainEngine
    gpu: GpuDevice | None = None
    why_no_gpu: str | None = None

    def choose(self, preference: Preference, work: float, numbers_moved: int, launches: int) -> Device:
        """`work` is in floating-point operations, `numbers_moved` counts inputs and results, and `launches` kernels."""
        if preference == "gpu":
            if self.gpu is None:
                reason = f"There is no GPU engine: {self.why_no_gpu}. Leave out `engine`, or ask for `cpu`."
                raise refusal("engine_unavailable", reason)
            return self.gpu
        if preference == "cpu" or self.gpu is None:
            return self.cpu
        on_gpu = GPU_LAUNCH * launches + GPU_NUMBER_MOVED * numbers_moved + GPU_OPERATION * work
        return self.gpu if on_gpu < CPU_OPERATION * work / self.cpu.threads**THREAD_SCALING else self.cpu

    def add_gpu(self, first_difference: Callable[[Device, Device], str | None]) -> None:
        """Start CuPy, and use it from now on unless the check finds something on which it differs from the CPU."""
        try:
            gpu = _start_gpu()
            difference = first_difference(gpu, self.cpu)
        except ModuleNotFoundError as error:
            self.why_no_gpu = f"{error.name} is not installed (the extras cuda12 and cuda13 bring CuPy)"
        # A missing driver, library or cache folder each has its own exception, and none may stop the service.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            self.why_no_gpu = f"CuPy could not start ({type(error).__name__}: {cause})"
        else:
            self.gpu = None if difference else gpu
            self.why_no_gpu = difference and f"the GPU disagreed with the CPU on {difference} in the start-up check"


def _start_gpu() -> GpuDevice:
    from gaussnode.engines.gpu import CupyEngine

    return CupyEngine()
