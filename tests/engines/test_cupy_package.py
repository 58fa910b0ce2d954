"""What can be checked against the real CuPy with no GPU. None of it shows that results on one are right."""

import ast
import importlib
import inspect
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import gaussnode
from gaussnode.engines.protocol import FUSABLE

pytestmark = pytest.mark.kernels
PACKAGE = Path(gaussnode.__file__).parent
NAME = re.compile(r"(?:\w+\.)*?(xp|special|functions|cupy|cupyx)((?:\.\w+)+)")
HOST_SPECIAL = {"stdtr", "ndtri", "stdtrit"}


def test_every_name_and_keyword_that_the_formulas_use_is_cupys():
    gpu = importlib.import_module("gaussnode.engines.gpu")
    roots = {"xp": gpu.cupy, "cupy": gpu.cupy, "cupyx": gpu.cupyx} | dict.fromkeys(
        ("special", "functions"), gpu.CupyEngine.special
    )
    checked = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match = (
                NAME.fullmatch(ast.unparse(node.func if isinstance(node, ast.Call) else node))
                if isinstance(node, ast.Call | ast.Attribute)
                else None
            )
            if not match or match[2][1:] in HOST_SPECIAL:
                continue
            found = reduce(getattr, match[2][1:].split("."), roots[match[1]])
            checked.add(match[2])
            plain_call = isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args)
            if plain_call and inspect.isfunction(found):
                inspect.signature(found).bind(*node.args, **{each.arg: None for each in node.keywords if each.arg})
    assert len(checked) > 60
    assert hasattr(gpu.cupy.ndarray, "mT")


@pytest.mark.parametrize("formula", FUSABLE)
def test_each_fused_formula_is_one_float64_kernel_for_sm_90(formula, monkeypatch):
    import cupy
    from cupy._core import _fusion_thread_local, core, fusion
    from cupy.cuda import compiler

    from gaussnode.engines.gpu import fused

    unallocated = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, 0), 0)
    arrays = (cupy.ndarray((0,), np.float64, unallocated),) * (formula.__code__.co_argcount - 1)
    history, state = fusion._FusionHistory(), _fusion_thread_local.thread_local
    state.history, state.is_old_fusing = history, True
    try:
        kernel, _ = history.get_fusion(fused(formula).func, arrays, formula.__name__)
    finally:
        state.history, state.is_old_fusing = None, False
    assert {np.dtype(each.dtype) for each in kernel.out_params} == {np.dtype(np.float64)}
    assert not re.search(r"\b(float|float16)\b", kernel.operation)
    inputs = "".join(f"const double {each.name} = data[{at}];" for at, each in enumerate(kernel.in_params))
    outputs = "".join(f"double &{each.name} = data[{9 + at}];" for at, each in enumerate(kernel.out_params))
    entry = f'extern "C" __global__ void run(double *data) {{{inputs}{outputs}\n{kernel.operation}}}'
    source = f"#include <cupy/carray.cuh>\n{kernel.preamble}\n{entry}"
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin"))
    options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(core.assemble_cupy_compiler_options(())))
    assert compiler.compile_using_nvrtc(source, options, arch="90", cache_in_memory=True)[0]
