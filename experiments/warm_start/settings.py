"""Chooses the settings that a run takes from its source. They override the preset, and the user's override them."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from ...configs.agent import ActorCriticConfig, NetworkConfig, OfflineConfig
from ...configs.built_in.offline import DAggerConfig
from ...configs.catalog import built_in_base
from ...configs.layers import Layer, settle
from ...configs.run import GAME_FIELDS, RunConfig
from ...configs.settings import settings_of, values_of
from ...configs.yaml_text import plain
from ...runtime.errors import TroupeError
from ...runtime.references import is_scripted
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import run_or_winner

Configs = tuple[RunConfig, Any]  # the run's and its agent's

_OF_THE_NETWORK = (*settings_of(NetworkConfig), "value_keys", "uint8", "core", "core_size", "share_torso")
_OF_THE_TEAMS = ("teams", "agent_ids", "central_value")
_OF_THE_VALUE_HEAD = ("q_loss", "dueling", "noisy", "atoms", "min_value", "max_value", "critics", "policy_sizes")
_OF_THE_VALUES_UNITS = ("rescale_values", "normalize_values", "min_return_std")
# With other values of these, weights keep their shapes but lose their meaning.
_OF_THE_WEIGHTS_MEANING = (
    "activation",
    "normalization",
    "normalize_observations",
    "per_pixel_statistics",
    "policy_keys",
)

_FOR_ANOTHER_AGENTS_POLICY = {"value_warmup": 0.1, "max_kl": 0.02}
_FOR_IMPALA = {"policy_rate": 0.02}  # it has no trust region
_FOR_A_CLONE = {
    "core": "none",
    "share_torso": False,
    "initial_scale": 0.3,
    # A good policy seldom fails, so a young critic's errors would be all that a shorter trace tells it.
    "gae_lambda": 1.0,
    "vtrace_lambda": 1.0,
}


def is_clone(source_config: Any, config: Any) -> bool:
    """Return whether a policy that was learned without a state value goes into an agent that needs one."""
    return isinstance(config, ActorCriticConfig) and not isinstance(source_config, ActorCriticConfig)


def settle_warm_start(cold: Configs, layers: Sequence[Layer]) -> Configs:
    """Return the configs of a run that has `init_from`. `cold` is what `layers` alone give."""
    folder = RunFolder(os.path.abspath(run_or_winner(str(cold[0].init_from))))
    source = folder.load_configs()
    run, config = settle(cold[0].agent, [Layer(_suggested(source, cold), str(folder.config_file)), *layers])
    for name in _OF_THE_WEIGHTS_MEANING:
        if (ours := getattr(config, name)) != (theirs := getattr(source[1], name)):
            raise TroupeError(
                f"{folder.path} was trained with {name} {theirs}, so its weights mean nothing with {ours}. "
                f"Leave {name} out, and the run takes it from there."
            )
    repeats = [each.env_args.get("action_repeat", 1) for each in (source[0], run)]
    if source[0].env and source[0].dataset and run.demonstrations == source[0].dataset and repeats[0] != repeats[1]:
        raise TroupeError(
            f"{folder.path} has action_repeat {repeats[0]}, so its dataset does not fit {repeats[1]}. "
            "Keep that, or add --demonstrations none."
        )
    return dataclasses.replace(run, init_from=str(folder.path)), config


def with_fixed_runs(run: RunConfig) -> RunConfig:
    return dataclasses.replace(run, fixed_teams={team: _settled(given) for team, given in run.fixed_teams.items()})


def with_teachers_run(config: Any) -> Any:
    if not (isinstance(config, DAggerConfig) and config.teacher):
        return config
    return dataclasses.replace(config, teacher=_settled(config.teacher))


def _settled(player: str | dict[str, Any]) -> str | dict[str, Any]:
    """Replaces a run that plays or teaches by its path and its settings, from which its networks are made."""
    if not isinstance(player, str) or is_scripted(player):
        return player
    folder = RunFolder(os.path.abspath(run_or_winner(player)))
    theirs, config = folder.load_configs()
    values = {name: getattr(theirs, name) for name in ("agent", *GAME_FIELDS)} | values_of(config)
    return {"run": str(folder.path), "config": plain(values | {"loss": None, "loss_settings": {}})}


def changed_settings(source: Configs, warm: Configs) -> dict[str, Any]:
    """Return the settings in which the run follows its source, and not its agent's defaults or preset."""
    ours, usual = values_of(*warm), values_of(*settle(warm[0].agent, [Layer({"env": warm[0].env})]))
    return {name: value for name, value in _suggested(source, warm).items() if usual[name] != value == ours[name]}


def _suggested(source: Configs, own: Configs) -> dict[str, Any]:
    theirs, ours = values_of(*source), values_of(*own)
    copied: tuple[str, ...] = _OF_THE_NETWORK + _OF_THE_TEAMS
    if _family(source[0].agent) == _family(own[0].agent):
        copied += _OF_THE_VALUE_HEAD + _OF_THE_VALUES_UNITS
        gentle = {"random_steps": 0, "epsilon_start": ours.get("epsilon_end")}  # the source has explored already
        if source[0].dataset and not own[0].dataset and isinstance(own[1], OfflineConfig):
            gentle["demonstrations"] = source[0].dataset  # as in IQL's paper, or it would forget what it has not met
    else:
        gentle = _FOR_ANOTHER_AGENTS_POLICY | (_FOR_A_CLONE if is_clone(source[1], own[1]) else {})
        gentle |= _FOR_IMPALA if _family(own[0].agent) == "impala" else {}
    if isinstance(source[1], ActorCriticConfig) == isinstance(own[1], ActorCriticConfig):
        copied += ("normalize_rewards",)  # The critics may fit, and their values must keep their units.
    values = {name: theirs[name] for name in copied if name in theirs} | gentle
    if values["products"] == "auto":  # That is the default of the source's agent, and need not suit this one.
        del values["products"]
    return {name: value for name, value in values.items() if name in ours}


def _family(agent: str) -> str:
    return built_in_base(agent) or agent
