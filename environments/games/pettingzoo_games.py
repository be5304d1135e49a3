"""PettingZoo's two interfaces, as a gymnasium environment with joint observations and actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...runtime.errors import TroupeError
from ..specs.conversion import make_spec
from ..specs.game import AGENTS, REWARDS, STATUS, WORLD_STATE, Status
from ..specs.masks import plain_mask, spaces_of_mask
from ..specs.observations import allow_all
from ..specs.reading import Reading, checked_mask
from ..specs.spaces import MASK, Nest, Space
from ..specs.spec import EnvironmentSpec
from .joint import joint_spec, nothing_seen
from .pettingzoo_interfaces import Outcome, ParallelInterface, Seen, TurnsInterface


def is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None))


class PettingZooGame:
    """Joins a game's agents. An episode ends when none is left. It resets once when made, to find masks and a state."""

    def __init__(self, env: Any, name: str, reading: Reading) -> None:
        self.env, self._name, takes_turns = env, name, hasattr(env, "agent_iter")
        self.render_mode = getattr(env, "render_mode", None) or getattr(env.unwrapped, "render_mode", None)
        self._agents = list(env.possible_agents)
        self._acting: list[Any] = []
        self._interface = (TurnsInterface if takes_turns else ParallelInterface)(env, name)
        infos = self._start(seed=0).infos
        self._specs = {agent: self._spec_of(agent, infos, reading) for agent in self._agents}
        self._blanks = {agent: nothing_seen(spec.observation) for agent, spec in self._specs.items()}
        state = self._world_state() if reading.world_state else None
        self._has_state = state is not None
        more = {} if state is None else {WORLD_STATE: Space.of("Box", state.shape, _observed_type(state))}
        specs = {str(agent): spec for agent, spec in self._specs.items()}
        # PettingZoo's conversion from turns to the parallel interface removes an agent only when it has ended.
        may_wait = not hasattr(env.unwrapped, "agent_iter")
        self.game_spec = joint_spec(specs, more, reading, name, takes_turns=takes_turns, may_wait=may_wait)
        assert self.game_spec.game
        self._weights = self.game_spec.game.score_weights
        self.observation_space, self.action_space = self.game_spec.observation, self.game_spec.action

    def reset(self, *, seed: int | None = None) -> tuple[Nest, dict[str, Any]]:
        return self._joint(self._start(seed), np.zeros(len(self._agents))), {}

    def step(self, actions: Mapping[str, Any]) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        outcome = self._interface.step({agent: actions[str(agent)] for agent in self._acting})
        if unknown := [agent for agent in self.env.agents if agent not in self._specs]:
            raise TroupeError(f"{self._name}: the agent {unknown[0]!r} is not among its possible_agents.")
        self._acted, self._acting = self._acting, outcome.acting
        rewards = np.array([outcome.rewards.get(agent, 0.0) for agent in self._agents])
        is_over, is_cut = not outcome.acting, Status.TRUNCATED in outcome.ended.values()
        info = {str(agent): each for agent, each in outcome.infos.items()}
        return self._joint(outcome, rewards), rewards @ self._weights, is_over and not is_cut, is_over, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _start(self, seed: int | None) -> Outcome:
        outcome = self._interface.reset(seed)
        if not outcome.acting:
            raise TroupeError(f"{self._name} has no agent after a reset. At least one must be there to act.")
        self._acting = outcome.acting
        self._latest: Seen = {}  # what each agent last observed, until it ends
        return outcome

    def _joint(self, outcome: Outcome, rewards: np.ndarray) -> Nest:
        status = [Status.ACTS if a in outcome.acting else outcome.ended.get(a, Status.WAITS) for a in self._agents]
        parts = {str(agent): self._part(agent, outcome, each) for agent, each in zip(self._agents, status, strict=True)}
        observation = {AGENTS: parts, STATUS: np.array(status, np.int32), REWARDS: rewards}
        if not self._has_state:
            return observation
        # Nothing is learned from the state of a game that is terminated, and some, such as multiwalker, have none.
        if outcome.acting or Status.TRUNCATED in outcome.ended.values():
            self._state = self.env.state()
        return observation | {WORLD_STATE: self._state}

    def _part(self, agent: Any, outcome: Outcome, status: Status) -> Nest:
        """Return an agent's observation. One that is away keeps its latest, to bootstrap from at a time limit."""
        spec, seen, info = self._specs[agent], outcome.seen.get(agent), outcome.infos.get(agent) or {}
        if seen is None:
            if status == Status.ACTS or (status == Status.TRUNCATED and agent in self._acted):
                raise TroupeError(f"{self._name} gave no observation for {agent}, which must act or bootstrap on one.")
            seen = self._latest.get(agent, self._blanks[agent])
        elif status == Status.ACTS and (MASK in info) != spec.adds_mask and (spec.adds_mask or spec.may_add_mask):
            raise TroupeError(
                f"{self._name}: {agent} has '{MASK}' in some infos alone. Give it at every reset and step."
            )
        elif spec.adds_mask:
            seen = spec.with_mask(seen, plain_mask(info[MASK]) if MASK in info else allow_all(spec))
        self._latest[agent] = self._blanks[agent] if status >= Status.TERMINATED else seen
        return seen

    def _spec_of(self, agent: Any, infos: Mapping[Any, Any], reading: Reading) -> EnvironmentSpec:
        """An agent whose first info has no mask gets one if another with its actions has, since it may join later."""
        name = f"{self._name}: {agent}"
        spec = make_spec(self.env.observation_space(agent), self.env.action_space(agent), name, reading)
        alike = [agent, *(each for each in infos if each in self._agents and each != agent)]
        for other in alike if spec.may_add_mask else ():
            if MASK in (info := infos.get(other) or {}) and self.env.action_space(other) == self.env.action_space(
                agent
            ):
                mask = checked_mask(spec.action, spaces_of_mask(plain_mask(info[MASK])), f"{name}'s action mask")
                return spec.adding_mask(mask)
        return spec

    def _world_state(self) -> np.ndarray | None:
        """Return the game's state, or None if it offers none."""
        # Some of PettingZoo's own games, such as rps, keep data under the name of this method.
        if not callable(getattr(self.env.unwrapped, "state", None)):
            return None
        try:
            return np.asarray(self.env.state())
        except NotImplementedError:  # PettingZoo's way to say that there is none
            return None


def _observed_type(state: np.ndarray) -> type:
    return np.uint8 if state.dtype == np.uint8 else np.float32
