"""The same work on a build for AVX2 alone, which most laptops and many servers have, and on one for AVX-512."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.servers import PACKED, body_of, poster
from benchmarks.timing import heading, repeated, row
from tests.support.server import serving

MOST_SLOWDOWN = 2.3
# Numba, OpenBLAS and NumPy each choose their own instructions. Builds of different kinds must not share a cache.
AVX2_ALONE = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NUMBA_CACHE_DIR": Path(__file__).parents[1] / ".venv-benchmark/numba-avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def table(cases):
    heading("AVX2 alone against AVX-512 (compute, ms)", "Work", "AVX-512", "AVX2", "×", "at most")
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        return
    work = [
        (cases.log_density, 200_000, (12, 20)),
        (cases.log_density, 3000, (900, 1100)),
        (cases.all_pairs, 3000, (90, 150)),
        (partial(cases.log_density, per_item=True), 3000, (20, 32)),
        (cases.observe, 60, (90, 150)),
        (cases.sample, 80_000, (20, 32)),
        (cases.fit, 20_000, (90, 150)),
        (cases.fit, 3000, (900, 1100)),
        (cases.update_log_precision, 1_000_000, (1, 1)),
        (cases.mixture_fit, 20_000, (27, 33)),
    ]
    prefix = ["env", *(f"{name}={value}" for name, value in AVX2_ALONE.items()), *servers.on_server_core()]
    with servers.gaussnode() as wide, serving(prefix) as narrow:
        for method, count, span in work:
            case = method((count,), size := cases.between(*span))
            call = (f"/v1/{case.route}?engine=cpu", body_of(case.request, PACKED), PACKED)
            with poster(wide, *call) as with_avx512, poster(narrow, *call) as with_avx2:
                fast, slow = np.median(repeated(lambda: (with_avx512()[1], with_avx2()[1]), 3), axis=0).tolist()
            name = f"{case.route} {case.label}".strip() + f", {count:,} × {size}"
            row(name, fast, slow, f"{slow / fast:.2f}" + " (missed)" * (slow > MOST_SLOWDOWN * fast), MOST_SLOWDOWN)
