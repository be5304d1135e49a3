"""Chooses the parts of an observation that a policy sees, and those that a critic sees."""

import dataclasses

from ..configs.agent import NetworkConfig
from ..environments.specs.spaces import MASK, describe
from ..environments.specs.spec import EnvironmentSpec
from ..runtime.errors import TroupeError, suggestion

PRIVILEGED = "privileged_state"  # MuJoCo Playground's name for what only a simulator knows


def policy_view(spec: EnvironmentSpec, config: NetworkConfig) -> EnvironmentSpec:
    """Returns the spec of what the policy sees, which is `spec` itself if it sees all. A mask is always kept."""
    own, hidden = spec.declared().observation, {PRIVILEGED, *spec.critic_keys}
    if config.policy_keys is None and isinstance(own, dict) and own.keys() - {*hidden, MASK}:
        return _view(spec, tuple(key for key in own if key not in hidden), "policy_keys")
    return _view(spec, config.policy_keys or (), "policy_keys")


def value_view(spec: EnvironmentSpec, config: NetworkConfig) -> EnvironmentSpec:
    return _view(spec, getattr(config, "value_keys", ()), "value_keys")


def _view(spec: EnvironmentSpec, keys: tuple[str, ...], field: str) -> EnvironmentSpec:
    if not keys:
        return spec
    if not isinstance(own := spec.declared().observation, dict):
        raise TroupeError(f"{field} chooses among the keys of a Dict, but the observation is {describe(own)}.")
    if unknown := [key for key in keys if key not in own]:
        raise TroupeError(f"{field}: the observation has no key '{unknown[0]}'.{suggestion(unknown[0], own)}")
    kept = {key: part for key, part in spec.observation.items() if key in keys or key == MASK}
    return spec if len(kept) == len(spec.observation) else dataclasses.replace(spec, observation=kept)
