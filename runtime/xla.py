"""Compile with options that help on a CPU, where this version of XLA has them."""

from collections.abc import Mapping
from typing import Any

import jax


def compile_for_cpu(lowered: Any, options: Mapping[str, Any]) -> Any:
    if options and jax.default_backend() == "cpu":
        try:
            return lowered.compile(dict(options))
        except jax.errors.JaxRuntimeError as error:
            if "compile option" not in str(error):
                raise
    return lowered.compile()
