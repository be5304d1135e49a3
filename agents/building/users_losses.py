"""Puts the losses that `--loss` names in the place of an agent's own."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ...configs.settings import Setting, settings_of
from ...runtime.errors import TroupeError, suggestion
from ...runtime.references import resolve, texts_in
from ..agent import Agent
from ..teams.game_agent import GameNetworks

_ORIGINAL = "original"


def with_users_losses(agent: Agent) -> Agent:
    """Only the learner applies this add-on, so that actors and loaded policies do not need the user's file."""
    config, objectives = agent.config, dict(agent.objectives)
    references = config.loss or {}
    own_names = {
        name: name.rpartition("/")[2] if isinstance(agent.networks, GameNetworks) else name for name in objectives
    }
    names = list(dict.fromkeys(own_names.values()))  # every team has the same
    if isinstance(references, str):
        if len(names) > 1:  # An add-on's objective does not make the choice ambiguous.
            names = list(dict.fromkeys(own_names[name] for name in objectives if not objectives[name].is_added))
        if len(names) != 1:
            choices = " or ".join(f"--loss {name}={references}" for name in names)
            in_python = "In Python, give `loss` a dict."
            raise TroupeError(
                f"this agent has {len(names)} objectives. Name the one to replace: {choices}. {in_python}"
            )
        references = dict.fromkeys(names, references)
    if unknown := [name for name in references if name not in [*names, *objectives]]:
        raise TroupeError(f"this agent has no objective '{unknown[0]}'.{suggestion(unknown[0], names)}")
    for name in objectives:
        if (reference := references.get(name) or references.get(own_names[name])) is None:
            continue
        function = _find(reference, config)
        keywords = _keywords(function, reference, config.loss_settings)
        if _ORIGINAL in keywords:
            keywords[_ORIGINAL] = objectives[name].loss
        objectives[name] = dataclasses.replace(objectives[name], loss=functools.partial(function, **keywords))
    for key in config.loss_settings:
        loss_setting(config, key)
    return dataclasses.replace(agent, objectives=objectives)


def loss_setting(config: Any, key: str) -> Setting:
    """Returns one of `loss_settings` as the user's losses declare it."""
    accepted: dict[str, Setting] = {}
    for reference in texts_in(config.loss):
        accepted |= _settings(_find(reference, config), reference)
    accepted.pop(_ORIGINAL, None)
    if key not in accepted:
        hint = suggestion(key, accepted) or " Settings are the keyword parameters of the function given as --loss."
        raise TroupeError(f"loss_settings: no loss has a setting '{key}'.{hint}")
    return accepted[key]


def _find(reference: str, config: Any) -> Callable[..., Any]:
    for setting in settings_of(type(config)).values():
        if reference in typing.get_args(setting.type):
            raise TroupeError(
                f"'{reference}' is built in: choose it with --{setting.name.replace('_', '-')} {reference}."
            )
    return resolve(reference)


def _settings(function: Any, reference: str) -> dict[str, Setting]:
    """Returns the parameters after (step, config, networks), typed by their annotation or default."""
    parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
    if len(parameters) < 3 or parameters[2].kind is inspect.Parameter.KEYWORD_ONLY:
        raise TroupeError(f"loss {reference} must be a function that takes (step, config, networks).")
    scalars, settings = {kind.__name__: kind for kind in (bool, int, float, str)}, {}
    for parameter in parameters[3:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name, default = parameter.name, parameter.default
            declared = str(getattr(parameter.annotation, "__name__", parameter.annotation))
            by_default = type(default) if type(default) in (bool, float, str) else Any
            settings[name] = Setting(name, scalars.get(declared, by_default), default)
    return settings


def _keywords(function: Any, reference: str, given: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {}
    for name, setting in _settings(function, reference).items():
        if name in given:
            is_traced = isinstance(given[name], jax.Array)  # a number that differs between the runs of one program
            keywords[name] = given[name] if is_traced else setting.convert(given[name], f"loss_settings: {name}")
        elif setting.default is inspect.Parameter.empty and name != _ORIGINAL:
            raise TroupeError(f"loss {reference} needs a value for '{name}': add --loss-settings {name}=VALUE.")
        else:
            keywords[name] = setting.default
    return keywords
