"""The built-in agents by name, and the config class of any agent."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..runtime.errors import TroupeError, suggestion
from ..runtime.references import refer_to, resolve
from .add_ons import annotation_of, with_add_on_settings
from .agent import AgentConfig
from .auto import AUTO
from .built_in import off_policy, offline, on_policy

DISCRETE, BOUNDED, EITHER, ANY = "discrete", "bounded continuous", "discrete or bounded continuous", "any"
ANY_BOUNDED = "any, if bounded"


class Entry(NamedTuple):
    title: str
    config: type[AgentConfig]
    actions: str
    learns: str


BUILT_IN = {
    "dqn": Entry("DQN", off_policy.DQNConfig, DISCRETE, "off-policy"),
    "r2d2": Entry("R2D2", off_policy.R2D2Config, DISCRETE, "off-policy"),
    "pqn": Entry("PQN", on_policy.PQNConfig, DISCRETE, "on-policy"),
    "ddpg": Entry("DDPG", off_policy.DDPGConfig, BOUNDED, "off-policy"),
    "td3": Entry("TD3", off_policy.TD3Config, BOUNDED, "off-policy"),
    "sac": Entry("SAC", off_policy.SACConfig, ANY_BOUNDED, "off-policy"),
    "d4pg": Entry("D4PG", off_policy.D4PGConfig, BOUNDED, "off-policy"),
    "crossq": Entry("CrossQ", off_policy.CrossQConfig, BOUNDED, "off-policy"),
    "simba": Entry("SimbaV2", off_policy.SimbaConfig, BOUNDED, "off-policy"),
    "xqc": Entry("XQC", off_policy.XQCConfig, BOUNDED, "off-policy"),
    "mpo": Entry("MPO", off_policy.MPOConfig, EITHER, "off-policy"),
    "ppo": Entry("PPO", on_policy.PPOConfig, ANY, "on-policy"),
    "impala": Entry("IMPALA", on_policy.IMPALAConfig, ANY, "on-policy"),
    "vmpo": Entry("V-MPO", on_policy.VMPOConfig, ANY, "on-policy"),
    "alphazero": Entry("AlphaZero", off_policy.AlphaZeroConfig, DISCRETE, "by search"),
    "bc": Entry("BC", offline.BCConfig, ANY, "offline"),
    "crr": Entry("CRR", offline.CRRConfig, EITHER, "offline"),
    "iql": Entry("IQL", offline.IQLConfig, EITHER, "offline"),
    "cql": Entry("CQL", offline.CQLConfig, EITHER, "offline"),
    "td3bc": Entry("TD3+BC", offline.TD3BCConfig, BOUNDED, "offline"),
    "dagger": Entry("DAgger", offline.DAggerConfig, ANY, "by imitation"),
}


def canonical_name(agent: str | Callable[..., Any]) -> str:
    if not isinstance(agent, str):
        agent = refer_to(agent)
    if agent.startswith("troupe.agents.") and (short := agent.rpartition(":make_")[2]) in BUILT_IN:
        return short
    if ":" in agent:
        return agent
    if agent.lower() == AUTO:
        raise TroupeError("auto chooses an agent only for `train` and `sweep`. Here, name one, such as ppo.")
    if (name := agent.lower().replace("-", "").replace("_", "").replace("+", "")) not in BUILT_IN:
        as_dqn = " It is dqn with the settings in docs/reference/agents/dqn.md." if name == "rainbow" else ""
        raise TroupeError(
            f"there is no agent '{agent}'.{as_dqn or suggestion(agent, [AUTO, *BUILT_IN, 'MODULE:NAME'])}"
        )
    return name


def name_or_auto(agent: str | Callable[..., Any]) -> str:
    return AUTO if isinstance(agent, str) and agent.lower() == AUTO else canonical_name(agent)


def built_in_base(name: str) -> str | None:
    """The built-in agent whose config this agent has, or derives its own from."""
    by_config = {entry.config: key for key, entry in BUILT_IN.items()}
    return next((by_config[kind] for kind in config_type(name).__mro__ if kind in by_config), None)


def config_type(name: str, add: Sequence[str] = ()) -> type[AgentConfig]:
    """Returns the config class of this agent, with the settings of the add-ons in `add`."""
    return with_add_on_settings(BUILT_IN[name].config if name in BUILT_IN else _users_config_type(name), add)


def _users_config_type(name: str) -> type[AgentConfig]:
    """A user's agent names its config class in the annotation of its first parameter."""
    factory = resolve(name)
    parameters = list(inspect.signature(factory).parameters) if callable(factory) else []
    kind = annotation_of(factory, parameters[0], f"agent {name}") if len(parameters) >= 2 else None
    if not (isinstance(kind, type) and issubclass(kind, AgentConfig)):
        raise TroupeError(
            f"agent {name} must look like `def make(config: MyConfig, spec) -> Agent`, "
            "with MyConfig a dataclass derived from one in troupe.configs."
        )
    if "__dataclass_fields__" not in vars(kind) and inspect.get_annotations(kind):
        raise TroupeError(f"{kind.__name__} needs the decorator @dataclass(frozen=True, kw_only=True).")
    return kind
