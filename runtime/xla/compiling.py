"""Chooses the compiler's options for each kind of program on a CPU."""

import contextlib
import functools
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

YNNPACK = "xla_cpu_experimental_ynn_fusion_type"  # the kinds of work that it does in place of Eigen and LLVM
# `xla_cpu_copy_insertion_use_region_analysis` would save a few copies, but gives wrong sums in some loops.
FOR_UPDATES = {
    # In JAX 0.10, its convolutions take seven times as long as Eigen's, or more.
    YNNPACK: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
    # Each of these takes about a tenth off an update or its compilation.
    "xla_backend_optimization_level": 1,  # LLVM's higher levels make these kernels no faster
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # it makes three kernels of every small sum
}
# Acting multiplies few rows by whole layers, which takes YNNPACK up to three times as long as Eigen.
FOR_ACTING = {YNNPACK: "", "xla_backend_optimization_level": 1}
FOR_COMPILED_RUNS = FOR_UPDATES | {YNNPACK: "LIBRARY_FUSION_TYPE_REDUCE"}
ON_THE_CALLING_THREAD = FOR_ACTING | {"xla_cpu_multi_thread_eigen": False}
# Optimising a program that runs only once would cost more than it saves.
RUN_ONCE = {"xla_backend_optimization_level": 0, "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}


def compile_for_cpu(lowered: Any, options: Mapping[str, Any], is_on_cpu: bool = False) -> Any:
    """Compiles with these options on a CPU, if this version of XLA has them. XLA_FLAGS overrides any of them."""
    import jax

    options = {name: value for name, value in options.items() if f"--{name}=" not in os.environ.get("XLA_FLAGS", "")}
    if is_asked_of_jax():  # JAX would refuse to call a compiled program, or stop at a NaN that only marks a gap.
        return functools.partial(_without_debugging, _without_debugging(compile_for_cpu, lowered, options, is_on_cpu))
    if options and (is_on_cpu or jax.default_backend() == "cpu"):
        # XLA refuses an unknown option before it compiles. An error with any other cause is raised again below.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(dict(options))
    return lowered.compile()


def is_asked_of_jax() -> bool:
    """Whether one of JAX's own switches for debugging is on, as with JAX_DISABLE_JIT=1 or JAX_DEBUG_NANS=1."""
    import jax

    return any(jax.config.values[name] for name in ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs"))


def _without_debugging(function: Any, *inputs: Any) -> Any:
    import jax

    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return function(*inputs)


def start_compiling(lowered: Any, options: Mapping[str, Any]) -> Future[Any]:
    """Does `compile_for_cpu` on a thread of its own. The compiler leaves Python free to trace the next program."""
    thread = ThreadPoolExecutor(1, "compiling")
    compiling = thread.submit(compile_for_cpu, lowered, options)
    thread.shutdown(wait=False)
    return compiling
