"""Checks on what a loss returns. They run while it is traced, so they cost nothing in training."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ..runtime.errors import TroupeError, suggestion
from ..runtime.users_code import users_line
from .recipe import Loss, Prepared, Ratio, Recipe

_NUMBERS = (jax.Array, np.ndarray, np.number, float, int)


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


def check_recipe(recipe: Recipe) -> None:
    for name, objective in recipe.objectives.items():
        if isinstance(objective.groups, str) or not objective.groups:
            raise TroupeError(f"objective '{name}' needs a list of the groups that it trains, as in ['policy'].")
        if unknown := sorted(set(objective.groups) - set(recipe.groups)):
            hint = suggestion(unknown[0], recipe.groups)
            raise TroupeError(f"objective '{name}' trains '{unknown[0]}', which is no group.{hint}")


@contextlib.contextmanager
def naming_untraceable(loss: Callable[..., Any]) -> Iterator[None]:
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TroupeError(
            f"loss {name_of(loss)} asks for an array's value while it is traced, at {users_line(error)}. "
            "Use jax.numpy in place of NumPy and float(), and jnp.where in place of `if`."
        ) from error


def checked_loss(output: Any, function: Callable[..., Any], batch_size: int) -> Loss:
    def refuse(found: str, fix: str) -> TroupeError:
        return TroupeError(f"loss {name_of(function)} returned {found}. {fix}")

    loss = output if isinstance(output, Loss) else Loss(output)
    if not isinstance(loss.value, _NUMBERS):
        raise refuse(type(loss.value).__name__, "Return a scalar, or Loss(scalar, metrics=..., priorities=...).")
    if jnp.shape(loss.value) != ():
        raise refuse(f"shape {jnp.shape(loss.value)}, not a scalar", "Reduce it, for example with .mean().")
    if not jnp.issubdtype(jnp.result_type(loss.value), jnp.floating):
        raise refuse(f"a scalar of type {jnp.result_type(loss.value)}", "Only a float has a gradient.")
    if loss.priorities is not None and _shape_of(loss.priorities) != (batch_size,):
        raise refuse(f"priorities of {_describe(loss.priorities)}", f"Return one per item: shape ({batch_size},).")
    check_metrics(loss.metrics, f"loss {name_of(function)}")
    return loss


def checked_prepared(output: Any, function: Callable[..., Any]) -> Prepared:
    if not isinstance(output, Prepared):
        raise TroupeError(f"{name_of(function)} returned {type(output).__name__}. Return Prepared(batch).")
    check_metrics(output.metrics, name_of(function))
    return output


def check_metrics(metrics: Any, source: str) -> None:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TroupeError(f"{source} returned metrics as {type(metrics).__name__}. Use a dict from names to scalars.")
    for name, value in metrics.items():
        for number in value if isinstance(value, Ratio) else [value]:
            if _shape_of(number) != ():
                raise TroupeError(
                    f"{source} returned the metric '{name}' of {_describe(number)}. "
                    "Reduce it to a scalar, for example with .mean()."
                )


def check_has_gradient(
    loss: Callable[[Any], Any], weights: Mapping[str, Any], needed: Sequence[str], function: Callable[..., Any]
) -> None:
    """Refuses a loss from which no path of derivatives leads to one of the `needed` groups of `weights`."""
    reached: list[str] = []

    @jax.custom_vjp
    def watched(weights: Any) -> Any:
        return weights

    def backward(_: None, cotangents: Any) -> tuple[None]:
        for name in weights:
            if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(cotangents[name])):
                reached.append(name)
        return (None,)

    watched.defvjp(
        lambda primals: (jax.tree.map(lambda each: each.value, primals), None), backward, symbolic_zeros=True
    )
    jax.eval_shape(jax.grad(lambda weights: loss(watched(weights))), weights)
    if missed := next((name for name in needed if name not in reached), None):
        otherwise = " If it should not train that group, take it out of the objective's `groups`." if reached else ""
        raise TroupeError(
            f"loss {name_of(function)} has no gradient to the group '{missed}', which its objective trains. Compute "
            f'it from step.params["{missed}"], not only from targets, the batch, an argmax or stop_gradient.{otherwise}'
        )


def check_state_is_fixed(group: str, before: Any, after: Any) -> None:
    """Refuses an `inference_only` group whose network, traced in training mode, has replaced any of its state."""
    if any(old is not new for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)):
        raise TroupeError(
            f"the group '{group}' has a layer that changes its state while it trains, as batch norm does. This agent "
            "compares its policy with the policy that acted, and such a layer makes them differ before any update. "
            "Use layer norm (--normalization layer), or have the layer always use its stored statistics."
        )


def _shape_of(value: Any) -> tuple[int, ...] | None:
    return jnp.shape(value) if isinstance(value, _NUMBERS) else None


def _describe(value: Any) -> str:
    return f"type {type(value).__name__}" if _shape_of(value) is None else f"shape {_shape_of(value)}"
