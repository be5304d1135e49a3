"""Find an agent by name or reference, and say which actions the built-in ones take."""

import ast
import dataclasses
import functools
import importlib
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import configs
from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import refer_to, resolve

DISCRETE, BOUNDED, EITHER, ANY = "discrete", "bounded continuous", "discrete or bounded continuous", "any"


class Entry(NamedTuple):
    title: str
    actions: str
    learns: str


BUILT_IN = {
    "dqn": Entry("DQN", DISCRETE, "off-policy"),
    "r2d2": Entry("R2D2", DISCRETE, "off-policy"),
    "ddpg": Entry("DDPG", BOUNDED, "off-policy"),
    "td3": Entry("TD3", BOUNDED, "off-policy"),
    "sac": Entry("SAC", BOUNDED, "off-policy"),
    "d4pg": Entry("D4PG", BOUNDED, "off-policy"),
    "ppo": Entry("PPO", ANY, "on-policy"),
    "impala": Entry("IMPALA", ANY, "on-policy"),
    "vmpo": Entry("V-MPO", ANY, "on-policy"),
    "bc": Entry("BC", ANY, "offline"),
    "crr": Entry("CRR", EITHER, "offline"),
}


def canonical_name(agent: str | Callable[..., Any]) -> str:
    if not isinstance(agent, str):
        agent = refer_to(agent)
    if agent.startswith("troupe.agents.") and (short := agent.rpartition(":make_")[2]) in BUILT_IN:
        return short
    if ":" in agent:
        return agent
    if (name := agent.lower().replace("-", "").replace("_", "")) not in BUILT_IN:
        raise TroupeError(f"there is no agent '{agent}'.{suggestion(agent, [*BUILT_IN, 'MODULE:NAME'])}")
    return name


def agent_factory(name: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        return getattr(importlib.import_module(f"troupe.agents.{name}"), f"make_{name}")
    return resolve(name)


def config_type(name: str) -> type:
    """The class that the factory's first parameter is annotated with."""
    factory = agent_factory(name)
    parameters = list(inspect.signature(factory, eval_str=True).parameters.values()) if callable(factory) else []
    kind = parameters[0].annotation if len(parameters) >= 2 else None
    if not (isinstance(kind, type) and issubclass(kind, configs.AgentConfig)):
        raise TroupeError(
            f"agent {name} must look like `def make(config: MyConfig, spec) -> Agent`, "
            "with MyConfig a dataclass derived from one in troupe.configs."
        )
    if "__dataclass_fields__" not in vars(kind) and inspect.get_annotations(kind):
        raise TroupeError(f"{kind.__name__} needs the decorator @dataclass(frozen=True, kw_only=True).")
    return kind


@functools.cache
def quick_config_type(name: str) -> type:
    """A twin of `config_type(name)`, for help and for checking flags.

    Importing an agent loads JAX, which takes seconds. Its config needs none of that, so only the class is run.
    """
    if name not in BUILT_IN:
        return config_type(name)
    path = Path(__file__).parent.parent / "agents" / f"{name}.py"
    statements = ast.parse(path.read_text(encoding="utf-8")).body
    definition = next(each for each in statements if isinstance(each, ast.ClassDef) and each.name.endswith("Config"))
    names = {**vars(configs), "dataclass": dataclasses.dataclass, "Literal": typing.Literal, "TroupeError": TroupeError}
    exec(compile(ast.Module([definition], []), path, "exec"), names)
    return names[definition.name]


def check_actions(name: str, spec: Any, source: str) -> None:
    from ..environments.spaces import describe

    fits = {DISCRETE: spec.is_discrete, BOUNDED: spec.is_bounded_box, ANY: True}
    fits[EITHER] = fits[DISCRETE] or fits[BOUNDED]
    if (entry := BUILT_IN.get(name)) and not fits[entry.actions]:
        is_offline = entry.learns == "offline"
        *others, last = (
            key for key, each in BUILT_IN.items() if fits[each.actions] and (each.learns == "offline") == is_offline
        )
        raise TroupeError(
            f"{entry.title} needs {entry.actions} actions, but the action of {source} is {describe(spec.action)}. "
            f"Try {', '.join(others) + ' or ' if others else ''}{last}."
        )
