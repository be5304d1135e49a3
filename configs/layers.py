"""Settle a run's config from its layers: defaults, then the preset, then a file, then flags."""

import copy
import fnmatch
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

from ..runtime.errors import TroupeError, nearest
from ..runtime.files import PathLike
from ..runtime.user_instances import id_in_name
from .add_ons import built_in_add_on
from .agent import AgentConfig
from .budgets import budgets_of
from .catalog import BUILT_IN, built_in_base, canonical_name, config_type
from .run import RunConfig
from .settings import Setting, settings_of
from .typed_text import read_users_config
from .yaml_text import read_mapping

PRESETS = Path(__file__).with_name("presets")
# EnvPool's ids in -v5 are Atari games, but for those of MuJoCo.
_ENVPOOL_ATARI = r"(?!(Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w+|Pusher|Reacher|Swimmer|Walker2d)-)\w+-v5"
# What other libraries call our fields.
_NAMES_ELSEWHERE = {
    "lr": "learning_rate",
    "gamma": "discount",
    "tau": "target_rate",
    "buffer_size": "replay_size",
    "learning_starts": "min_replay_size",
    "total_timesteps": "steps",
    "n_steps": "sequence_length n_step",
    "policy_kwargs": "hidden_sizes",
    "net_arch": "hidden_sizes",
    "n_envs": "num_envs",
    "ent_coef": "entropy_cost",
    "vf_coef": "value_cost",
    "baseline_cost": "value_cost",
}


@dataclass(frozen=True)
class Layer:
    """Some settings. A key such as `loss_settings.cost` names one entry of a mapping."""

    values: Mapping[str, Any]
    file: str | None = None
    are_flags: bool = False
    is_stored: bool = False  # written by a run, so it lacks only the fields that were added since

    def spell(self, key: str) -> str:
        return "--" + key.replace("_", "-") if self.are_flags else key

    def convert(self, known: Mapping[str, Setting], agent: str) -> dict[str, Any]:
        where = f"{self.file}: " if self.file else ""
        converted: dict[str, Any] = {}
        for written, value in self.values.items():
            key, is_nested, inner = written.partition(".")
            key = key.replace("-", "_")
            if key not in known:
                hint = suggest_field(key, known, self.spell)
                kind = "flag" if self.are_flags else "setting"
                raise TroupeError(f"{where}{agent} has no {kind} '{self.spell(key)}'.{hint}")
            if is_nested and (not known[key].has_keys or not inner or "." in inner):
                raise TroupeError(
                    f"{where}there is no setting '{written}'. A dot leads one level into KEY=VALUE pairs."
                )
            new = known[key].convert({inner: value} if is_nested else value, where + self.spell(key))
            if key in converted and not (isinstance(new, dict) and isinstance(converted[key], dict)):
                raise TroupeError(f"{where}'{key}' is set twice.")
            converted[key] = converted[key] | new if key in converted else new
        return converted


def suggest_field(name: str, known: Collection[str], spell: Callable[[str], str]) -> str:
    if name == "core":
        return " For a recurrent core, use r2d2, ppo, sac or td3."
    if name == "action_repeat":
        return f" It is an argument of the environment: {spell('env_args')} action_repeat=N."
    if name == "policy_lag":
        return " It is for ppo and pqn. The other agents act while they learn anyway."
    if name == "batch_size" and "minibatches" in known:
        return f" Set {spell('minibatches')}, which is num_envs × sequence_length / batch_size."
    add_on = name.partition("_")[0]
    if not any(field.startswith(add_on) for field in known) and built_in_add_on(add_on):
        return f" An add-on's settings come with it: {spell('add')} {add_on}."
    usual = [field for field in _NAMES_ELSEWHERE.get(name, "").split() if field in known]
    owners = [agent for agent, entry in BUILT_IN.items() if name.removeprefix("no_") in settings_of(entry.config)]
    is_for_an_agent = all(field in known for field in settings_of(AgentConfig))  # `troupe eval` has no agent's flags
    if owners and is_for_an_agent and not usual and name.removeprefix("no_") not in known:
        *others, last = owners
        return f" It is for {', '.join(others) + ' and ' if others else ''}{last}."
    match = usual[0] if usual else nearest(name, known)
    return f" Did you mean {spell(match)}?" if match else ""


@functools.cache
def presets_of(agent: str, machine: str = "cpu") -> dict[str, Any]:
    """Returns the agent's values for this kind of machine, by environment id or pattern."""
    path = PRESETS / ("" if machine == "cpu" else machine) / f"{agent}.yaml"
    return read_mapping(path) if agent.isalnum() and path.is_file() else {}


def preset_for(agent: str, env: str | None, machine: str = "cpu") -> Layer:
    """Returns the tuned values for this environment.

    A user's agent gets those of the built-in agent whose config it derives from, except where it has its own defaults.
    """
    if machine == "none":
        return Layer({})
    base = built_in_base(agent) or ""
    env = id_in_name(env or "")
    name = env.removeprefix("envpool/")
    if name != env and re.fullmatch(_ENVPOOL_ATARI, name):
        name = f"ALE/{name}"
    own = _fields_declared_below(config_type(agent), BUILT_IN[base].config) if base else set()
    names = (name, name.removeprefix("gymnax/"))  # without one of its own, a task has that of gymnasium's twin
    for each, (pattern, values) in itertools.product(names, presets_of(base, machine).items()):
        if fnmatch.fnmatchcase(each, pattern):
            title = f"the {base} preset for {pattern}" + (" on an accelerator" if machine != "cpu" else "")
            return Layer({key: values[key] for key in values if key not in own}, title)
    if machine != "cpu":
        raise TroupeError(f"{agent} has no {machine} preset for '{env}'. Leave out --preset, or see `troupe list`.")
    return Layer({})


def _fields_declared_below(kind: type, base: type) -> set[str]:
    return {name for each in kind.__mro__ if each not in base.__mro__ for name in inspect.get_annotations(each)}


def all_settings(kind: type) -> dict[str, Setting]:
    if clashing := sorted(settings_of(RunConfig).keys() & settings_of(kind).keys()):
        raise TroupeError(f"{kind.__name__} has a field '{clashing[0]}', as every run does. Rename it.")
    return settings_of(RunConfig) | settings_of(kind)


def config_type_of(agent: str, layers: Sequence[Layer]) -> type:
    """Returns the agent's config class, with the settings of the add-ons that the last layer to name any gives."""
    setting = settings_of(config_type(agent))["add"]
    named = [setting.convert(layer.values["add"], layer.spell("add")) for layer in layers if "add" in layer.values]
    return config_type(agent, named[-1] if named else setting.default)


def values_before(known: Mapping[str, Setting], stored: Collection[str]) -> dict[str, Any]:
    """For each field that a stored config lacks, returns the value under which its run goes on as it began."""
    values = {name: each.metadata.get("before", each.default) for name, each in known.items() if name not in stored}
    return {name: copy.copy(value) for name, value in values.items() if value is not MISSING}


def settle(agent: str, layers: Sequence[Layer]) -> tuple[RunConfig, Any]:
    """Returns the run's config and the agent's. Later layers win, and mappings merge by key."""
    for layer in layers:
        if (named := layer.values.get("agent")) and canonical_name(str(named)) not in (agent, built_in_base(agent)):
            raise TroupeError(f"{layer.file or 'the config'} is for the agent {named}, not {agent}.")
    kind = config_type_of(agent, layers)
    known = all_settings(kind)
    given = [layer.convert(known, agent) for layer in layers]
    env = next((values["env"] for values in reversed(given) if "env" in values), None)
    stored = next((layer for layer in layers if layer.is_stored), None)
    machine = next((values["preset"] for values in reversed(given) if "preset" in values), "cpu")
    base = values_before(known, stored.values) if stored else preset_for(agent, env, machine).convert(known, agent)
    values: dict[str, Any] = {}
    for converted in [base, *given]:
        for key, value in converted.items():
            merges = isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | value if merges else value
    values["agent"] = agent
    if _is_prioritized_unasked(agent, values, given):
        values["prioritized"] = "auto"
    if getattr(kind, "plans", False):
        values["planning"] = True
    run = RunConfig(**{key: values.pop(key) for key in settings_of(RunConfig) if key in values})
    if costs := budgets_of(config := kind(**values)):
        if run.dataset or run.demonstrations:
            raise TroupeError("lagrangian reads its costs from the environment's info, which a dataset does not hold.")
        run = replace(run, info=tuple(dict.fromkeys([*run.info, *costs])))
    return run, config


def _is_prioritized_unasked(agent: str, values: Mapping[str, Any], given: Sequence[Mapping[str, Any]]) -> bool:
    """Whether only a preset or a built-in default asks for priorities, which the user's own loss may not give."""
    base, kind = built_in_base(agent), config_type(agent)
    if not base or not (values.get("loss") or agent != base):
        return False
    chosen_by_the_user = _fields_declared_below(kind, BUILT_IN[base].config).union(*given)
    return "prioritized" not in chosen_by_the_user and values.get("prioritized", getattr(kind, "prioritized", False))


def file_layers(path: PathLike | None) -> list[Layer]:
    return [] if path is None else [Layer(read_users_config(Path(path)), str(path))]


def load_config(values: Mapping[str, Any], source: str) -> tuple[RunConfig, Any]:
    """Returns the configs that a complete mapping, such as a run's `config.yaml`, describes."""
    return settle(canonical_name(values["agent"]), [Layer(values, source, is_stored=True)])
