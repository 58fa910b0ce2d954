"""Loading every kernel while the worker already serves. Run as a program, it fills Numba's cache.

A compiler in a thread would take the GIL from every request, so what the cache lacks is compiled by a second process.
"""

import gc
import os
import subprocess
import sys
import threading
from time import perf_counter

from gaussnode.api.logs import logger
from gaussnode.compiling import KERNELS, Kernel
from gaussnode.engines.choice import Engines
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.kernels.fusion import fused
from gaussnode.engines.protocol import FUSABLE
from gaussnode.operations import catalogue  # noqa: F401  Importing the routes declares their kernels.


def kernels_in_order() -> tuple[list[Kernel], list[Kernel]]:
    """Those that many routes use, and then those of single models."""
    for formula in FUSABLE:
        fused(formula)
    by_name = sorted(KERNELS, key=lambda kernel: (kernel.function.__module__, kernel.function.__qualname__))
    of_models = [kernel for kernel in by_name if kernel.function.__module__.startswith("gaussnode.models.")]
    # In reverse, so that the JSON reader is first.
    return [kernel for kernel in reversed(by_name) if kernel not in of_models], of_models


class WarmUp:
    def __init__(self, engines: Engines) -> None:
        self._engines, self._loaded = engines, 0
        self._compiler: subprocess.Popen[bytes] | None = None
        self._is_stopped, self._lock = False, threading.Lock()

    def run(self) -> None:
        started, (common, of_models) = perf_counter(), kernels_in_order()
        try:
            self._load(common)
            self._engines.cpu = NumpyEngine(self._engines.cpu.threads)
            self._load(of_models)
        except InterruptedError:
            return
        except Exception:
            logger.exception("The kernels could not be loaded, so requests will be slower")
        else:
            logger.info("The kernels are loaded", extra={"fields": {"seconds": round(perf_counter() - started, 1)}})
        finally:
            self.stop()
            if self._compiler is not None:
                self._compiler.communicate()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._compiler is not None:
                self._compiler.kill()
                self._compiler.wait()

    def _load(self, kernels: list[Kernel]) -> None:
        for kernel in kernels:
            if self._compiler is not None or not kernel.load_if_cached():
                self._wait_for_compiler()
            if self._is_stopped:
                raise InterruptedError
            # If the other process has failed, or has no folder to write to, this compiles it.
            kernel.load()
            self._loaded += 1

    def _wait_for_compiler(self) -> None:
        with self._lock:
            if self._is_stopped:
                return
            # In a process group of its own, so that Ctrl-C reaches only the service, which then ends it.
            self._compiler = self._compiler or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._loaded)],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        assert self._compiler.stdout is not None
        self._compiler.stdout.readline()


def _compile_from(first: int) -> None:
    # A request, or a kernel that one is waiting for, comes first on a shared core.
    if sys.platform != "win32":
        os.nice(5)
    gc.set_threshold(100_000)
    common, of_models = kernels_in_order()
    for kernel in [*common, *of_models][first:]:
        kernel.load()
        print(kernel.function.__qualname__.partition(".")[0], flush=True)


if __name__ == "__main__":
    _compile_from(int(sys.argv[1]) if sys.argv[1:] else 0)
