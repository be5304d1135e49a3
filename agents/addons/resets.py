"""`reset_every` starts the trained networks afresh, and keeps replay (Nikishin et al., 2022)."""

from ...configs.agent import OffPolicyConfig
from ...environments.specs.spec import EnvironmentSpec
from ..agent import Agent


def with_resets(agent: Agent, spec: EnvironmentSpec) -> Agent:
    is_wanted = isinstance(agent.config, OffPolicyConfig) and agent.config.reset_every
    return agent.with_schedule(reset_period=agent.config.reset_every) if is_wanted else agent
