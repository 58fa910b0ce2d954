"""Finding the engines at start-up, and choosing between them for each request."""

from dataclasses import dataclass
from typing import Literal, Protocol

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.selfcheck import first_disagreement
from gaussnode.errors import refusal
from gaussnode.maths.engine import Engine

Preference = Literal["auto", "cpu", "gpu"]

# The model behind `auto`, in seconds. The GPU's figures are nominal ones for a data-centre card.
CPU_OPERATION = 1.5e-11
GPU_OPERATION = 2e-12
GPU_REQUEST = 1e-3
GPU_NUMBER_MOVED = 1e-9


class DeviceEngine(Engine, Protocol):
    def is_healthy(self) -> bool: ...

    def release_memory(self) -> None: ...


@dataclass(frozen=True)
class Engines:
    cpu: NumpyEngine
    gpu: DeviceEngine | None = None
    why_no_gpu: str | None = None

    def choose(self, preference: Preference, work: float, numbers_moved: int) -> Engine:
        """`work` is in floating-point operations; `numbers_moved` counts inputs and results."""
        if preference == "gpu":
            if self.gpu is None:
                reason = f"There is no GPU engine: {self.why_no_gpu}. Leave out `engine`, or ask for `cpu`."
                raise refusal("engine_unavailable", reason)
            return self.gpu
        if preference == "cpu" or self.gpu is None:
            return self.cpu
        on_gpu = GPU_REQUEST + GPU_NUMBER_MOVED * numbers_moved + GPU_OPERATION * work
        return self.gpu if on_gpu < CPU_OPERATION * work / self.cpu.threads else self.cpu


def find_engines(threads: int, use_gpu: bool = True) -> Engines:
    cpu = NumpyEngine(threads)
    if not use_gpu:
        return Engines(cpu, why_no_gpu="it is turned off by GAUSSNODE_GPU")
    try:
        gpu = _start_gpu()
        primitive = first_disagreement(gpu, cpu)
    except ModuleNotFoundError as error:
        return Engines(cpu, why_no_gpu=f"{error.name} is not installed (the extras cuda12 and cuda13 bring CuPy)")
    # A missing driver, library or cache folder each has its own exception, and none may stop the service.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return Engines(cpu, why_no_gpu=f"CuPy could not start ({type(error).__name__}: {cause})")
    if primitive is not None:
        return Engines(cpu, why_no_gpu=f"the GPU disagreed with the CPU on {primitive} in the start-up check")
    return Engines(cpu, gpu)


def _start_gpu() -> DeviceEngine:
    from gaussnode.engines.gpu import CupyEngine

    return CupyEngine()
