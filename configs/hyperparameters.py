"""Finds and sets an agent's hyperparameters: the numbers in its config that can change while a run lasts.

Those in `loss_settings` are named `loss_settings.KEY`.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..runtime.errors import TroupeError
from .layers import Layer, all_settings
from .settings import Setting, alternatives, settings_of

Hyperparameters = dict[str, float | None]
OF_THE_LOSS = "loss_settings"


def can_change(setting: Setting) -> bool:
    is_number = set(alternatives(setting.type)) <= {int, float, type(None)}
    return setting.name == OF_THE_LOSS or (is_number and not setting.metadata.get("fixed"))


def hyperparameters_in(config: Any) -> Hyperparameters:
    """Returns every hyperparameter of the config, by name."""
    values = {name: getattr(config, name) for name, each in settings_of(type(config)).items() if can_change(each)}
    of_the_loss = {f"{OF_THE_LOSS}.{key}": value for key, value in values.pop(OF_THE_LOSS).items()}
    return values | {name: value for name, value in of_the_loss.items() if type(value) in (int, float)}


def floats_among(names: Collection[str], config: Any) -> dict[str, float]:
    """Returns those of these settings that hold floats, which compiled code can take as arguments."""
    values = vars(config) | {f"{OF_THE_LOSS}.{key}": value for key, value in config.loss_settings.items()}
    return {name: value for name in sorted(names) if isinstance(value := values.get(name), float)}


def may_differ(number: Any, usual: float) -> bool:
    """Whether work that depends on this number is needed. An array, which several runs share, may have any value."""
    return not isinstance(number, int | float) or number != usual


def read_hyperparameters(layer: Layer, kind: type, agent: str, when: str) -> Hyperparameters:
    """Returns the layer's values, and refuses any that cannot change. `when` is a phrase such as "in a population"."""
    own, numbers = settings_of(kind), Hyperparameters()
    for name, value in layer.convert(all_settings(kind), agent).items():
        entries = {f"{name}.{key}": each for key, each in value.items()} if name == OF_THE_LOSS else {name: value}
        for key, each in entries.items():
            if name not in own or not can_change(own[name]) or (key != name and type(each) not in (int, float)):
                raise TroupeError(
                    f"{layer.spell(key) if key == name else key} cannot change {when}. Only the agent's numbers "
                    "can, unless they set a shape, a starting value or what replay holds."
                )
        numbers |= entries
    return numbers


def as_fields(config: Any, numbers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config's fields that hold these, with their new values. None removes a key of `loss_settings`."""
    fields: dict[str, Any] = {}
    for name, value in numbers.items():
        field, is_nested, key = name.partition(".")
        if is_nested:
            entries = fields.get(field, getattr(config, field)) | {key: value}
            value = {each: entry for each, entry in entries.items() if entry is not None or each != key}
        fields[field] = value
    return fields


def with_hyperparameters(config: Any, numbers: Mapping[str, Any]) -> Any:
    return dataclasses.replace(config, **as_fields(config, numbers))


def with_arrays(config: Any, hyperparameters: Mapping[str, Any]) -> Any:
    """Returns the config that compiled code reads, in which these hyperparameters are arrays.

    It is assembled as JAX assembles any tree, without the constructor, whose checks need values. Every run's own
    values were checked when its config was settled.
    """
    traced = object.__new__(type(config))
    vars(traced).update(vars(config) | as_fields(config, hyperparameters))
    return traced


def describe_hyperparameters(numbers: Mapping[str, Any]) -> str:
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in numbers.items()
    )
