"""Checks on an agent's functions. They run before or while those are traced, so they cost nothing in training."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..networks.jax_internals import depends_on
from ..runtime.errors import TroupeError, suggestion
from ..runtime.users_code import users_line
from .recipe import AddedPrepare, Loss, LossInputs, Recipe, check_metrics, describe_value, name_of


class AsksForValuesError(TroupeError):
    """A loss uses Python or NumPy on an array, so that it cannot be compiled."""


def check_recipe(recipe: Recipe) -> None:
    for name, objective in recipe.objectives.items():
        if isinstance(objective.groups, str) or not objective.groups:
            raise TroupeError(f"objective '{name}' needs a list of the groups that it trains, as in ['policy'].")
        if unknown := sorted(set(objective.groups) - set(recipe.groups)):
            hint = suggestion(unknown[0], recipe.groups)
            raise TroupeError(f"objective '{name}' trains '{unknown[0]}', which is no group.{hint}")


def check_signatures(recipe: Recipe) -> None:
    """Refuses a function of the recipe that the learner could not call."""
    for name, group in recipe.groups.items():
        check_signature(group.init, f"the init of group '{name}'", ["key"])
    for name, objective in recipe.objectives.items():
        check_signature(objective.loss, f"the loss of objective '{name}'")
        for term in objective.terms:
            check_signature(term.loss, f"a term of objective '{name}'")
    for prepare in recipe.schedule.prepare:
        check_signature(prepare.func if isinstance(prepare, AddedPrepare) else prepare, "prepare")
    for name, source in recipe.datasets.items():
        check_signature(source.load, f"the load of dataset '{name}'", [])


def check_signature(function: Any, role: str, parameters: Sequence[str] = ("step", "config", "networks")) -> None:
    needed = f"{role} must be a function that takes ({', '.join(parameters)})"
    if not callable(function):
        raise TroupeError(f"{needed}, not a value of {describe_value(function)}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)  # A decorator may supply some arguments.
    except ValueError:  # A function that is written in C may not state its signature.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TroupeError(f"{needed}, but {name_of(function)} takes ({', '.join(signature.parameters)}).") from None


def checked_loss(function: Callable[..., Any], step: LossInputs[Any], config: Any, networks: Any) -> Loss:
    """Calls a loss, and refuses a result that the learner could not use."""

    def refusal(found: str, fix: str) -> TroupeError:
        return TroupeError(f"loss {name_of(function)} returned {found}. {fix}")

    try:
        output = function(step, config, networks)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise AsksForValuesError(
            f"loss {name_of(function)} asks for an array's value while it is traced, at {users_line(error)}. "
            "Use jax.numpy in place of NumPy and float(), and jnp.where in place of `if`. "
            "To look at values, add --debug."
        ) from error
    loss = output if isinstance(output, Loss) else Loss(output)
    if (found := describe_value(loss.value)) != describe_value(0.0):
        fix = "Reduce it, for example with .mean(). To return more, use Loss(scalar, metrics=..., priorities=...)."
        raise refusal(f"{found}, not a scalar", fix)
    if not jnp.issubdtype(jnp.result_type(loss.value), jnp.floating):
        raise refusal(f"a scalar of type {jnp.result_type(loss.value)}", "Only a float has a gradient.")
    if loss.priorities is not None and (found := describe_value(loss.priorities)) != describe_value(step.weights):
        raise refusal(f"priorities of {found}", f"Return one per item: {describe_value(step.weights)}.")
    check_metrics(loss.metrics, f"loss {name_of(function)}")
    return loss


def check_has_gradient(
    loss: Callable[[Any], Any], weights: Mapping[str, Any], needed: Sequence[str], name: str
) -> None:
    """Refuses a loss from which no path of derivatives leads to one of the `needed` groups of `weights`."""
    _, backward = jax.vjp(loss, weights)
    reached = [group for group in weights if depends_on(lambda one, group=group: backward(one)[0][group], 1.0)]
    if missed := next((group for group in needed if group not in reached), None):
        otherwise = " If it should not train that group, take it out of the objective's `groups`." if reached else ""
        raise TroupeError(
            f"loss {name} has no gradient to the group '{missed}', which its objective trains. Compute "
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
