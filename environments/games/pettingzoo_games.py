"""Presents a PettingZoo game as one gymnasium environment, whose observation and action hold a part for each agent.

Each of PettingZoo's two interfaces is stepped as its documented loop does, and what it reports is checked.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import TroupeError, suggestion
from ..specs.conversion import make_spec
from ..specs.game import AGENTS, REWARDS, STATUS, WORLD_STATE, Status
from ..specs.masks import plain_mask, spaces_of_mask
from ..specs.observations import allow_all
from ..specs.reading import Reading, checked_mask
from ..specs.spaces import MASK, Nest, Space
from ..specs.spec import EnvironmentSpec
from .joint import joint_spec, nothing_seen


def is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None))


class _Outcome(NamedTuple):
    """Holds what a reset or a step gave, by PettingZoo's own names of agents."""

    acting: list[Any]  # the agents that are to act next; none if the game is over
    seen: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, float] = {}
    ended: Mapping[Any, Status] = {}  # the agents that this step ended


class PettingZooGame:
    """Joins a game's agents. An episode ends when none is left. It resets once when made, to find masks and a state."""

    def __init__(self, env: Any, name: str, reading: Reading) -> None:
        self.env, self._name, self._takes_turns = env, name, hasattr(env, "agent_iter")
        self.render_mode = getattr(env, "render_mode", None) or getattr(env.unwrapped, "render_mode", None)
        self._agents = dict.fromkeys(env.possible_agents)
        self._acting: list[Any] = []
        infos = self._start(seed=0).infos
        self._specs = {agent: self._spec_of(agent, infos, reading) for agent in self._agents}
        self._blanks = {agent: nothing_seen(spec.observation) for agent, spec in self._specs.items()}
        more = self._world_state_space() if reading.world_state else {}
        specs = {str(agent): spec for agent, spec in self._specs.items()}
        # PettingZoo's conversion from turns to the parallel interface removes an agent only when it has ended.
        may_wait = not hasattr(env.unwrapped, "agent_iter")
        self.game_spec = joint_spec(specs, more, reading, name, takes_turns=self._takes_turns, may_wait=may_wait)
        assert self.game_spec.game
        self._weights = self.game_spec.game.score_weights
        self.observation_space, self.action_space = self.game_spec.observation, self.game_spec.action

    def reset(self, *, seed: int | None = None) -> tuple[Nest, dict[str, Any]]:
        return self._joint(self._start(seed), np.zeros(len(self._agents))), {}

    def step(self, actions: Mapping[str, Any]) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        actions = {agent: actions[str(agent)] for agent in self._acting}
        outcome = self._take_turn(*actions.values()) if self._takes_turns else self._step_together(actions)
        if unknown := [agent for agent in self.env.agents if agent not in self._agents]:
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

    def _start(self, seed: int | None) -> _Outcome:
        env, result = self.env, self.env.reset(seed=seed)
        if not env.agents:
            raise TroupeError(f"{self._name} has no agent after a reset. At least one must be there to act.")
        self._present = set(env.agents)  # the agents that have joined and not ended
        self._latest: dict[Any, Any] = {}  # what each agent last observed, until it ends
        self._owed: dict[Any, float] = {}  # what `rewards` has paid each agent since it was last selected
        self._fills_rewards = False
        self._acting = [env.agent_selection] if self._takes_turns else list(env.agents)
        if self._takes_turns:
            return _Outcome(self._acting, {agent: env.observe(agent) for agent in env.agents}, env.infos)
        return _Outcome(self._acting, *self._unpack(result, "reset", "observations", "infos"))

    def _step_together(self, actions: Mapping[Any, Any]) -> _Outcome:
        """Steps a `ParallelEnv`. An agent that leaves `agents` without having ended waits, and may come back."""
        env, parts = self.env, ("observations", "rewards", "terminations", "truncations", "infos")
        seen, rewards, terminations, truncations, infos = self._unpack(env.step(actions), "step", *parts)
        ended = self._endings(self._present.union(env.agents), terminations, truncations)
        if staying := [agent for agent in env.agents if agent in ended]:
            raise TroupeError(
                f"{self._name}: {staying[0]} is {ended[staying[0]].name.lower()}, but is still in `agents`, so it is "
                "unclear whether it is to act. Remove it from `agents` in the step that ends it; it may return in a "
                "later step. If it is to go on at once, leave its termination and truncation False."
            )
        self._present = self._present.union(env.agents).difference(ended)
        return _Outcome(list(env.agents), seen, infos, self._rewards(rewards), ended)

    def _take_turn(self, action: Any) -> _Outcome:
        """Steps an `AECEnv`. An agent that has ended is owed a step without an action, which is no step of the game."""
        env, were_there = self.env, set(self.env.agents)
        env.step(action)
        rewards, infos = self._rewards(getattr(env, "rewards", {})), dict(env.infos)
        for agent, reward in rewards.items():
            self._owed[agent] = self._owed.get(agent, 0.0) + reward
        self._fills_rewards |= any(rewards.values())
        # Each attribute is read once for each `step`, since PettingZoo's wrappers are slow to pass it on.
        agents, flags = env.agents, (env.terminations, env.truncations)
        over = self._endings(were_there.union(agents), *flags)
        seen = {agent: env.observe(agent) for agent in over if agent in agents or over[agent] == Status.TRUNCATED}
        retired, acting = set(), []
        while agents:
            agent = env.agent_selection
            rewards[agent] = rewards.get(agent, 0.0) + self._paid_through_last_alone(agent)
            if not (ending := self._endings([agent], *flags)):
                acting = [agent]
                break
            if agent in retired:
                raise TroupeError(
                    f"{self._name} keeps selecting {agent}, whose episode has ended. Its step must remove such an "
                    "agent, as `self._was_dead_step(action)` does."
                )
            if agent not in over:
                over, seen = over | ending, seen | {agent: env.observe(agent)}
            retired.add(agent)
            env.step(None)
            agents, flags = env.agents, (env.terminations, env.truncations)
        # An ending counts once its agent has been selected or removed, since `last()` may pay it until then.
        ended = {agent: status for agent, status in over.items() if agent in retired or agent not in agents}
        # The agents that wait are observed too: they bootstrap from this if the game is cut short.
        seen |= {agent: env.observe(agent) for agent in agents}
        return _Outcome(acting, seen, infos, rewards, ended)

    def _paid_through_last_alone(self, agent: Any) -> float:
        """Returns what `last()` pays the selected agent, unless `rewards` has paid that already."""
        owed = self._owed.pop(agent, 0.0)
        try:
            told = self._rewards({agent: self.env.last(False)[1]})[agent]
        except AttributeError as error:
            if error.name != "_cumulative_rewards":
                raise
            return 0.0  # The game keeps no sums for `last()`, so it pays through `rewards` alone.
        if not told or math.isclose(told, owed, rel_tol=1e-4, abs_tol=1e-5):
            return 0.0
        if self._fills_rewards:
            raise TroupeError(
                f"{self._name}: last() pays {agent} {told:g}, but `rewards` has paid it {owed:g} since its last move. "
                "Make them agree: in step, set the mover's `_cumulative_rewards` to 0, set `rewards` to what this "
                "step pays, and call `_accumulate_rewards()`."
            )
        return told

    def _unpack(self, result: Any, method: str, *parts: str) -> tuple[Any, ...]:
        if not (isinstance(result, tuple) and len(result) == len(parts)):
            raise TroupeError(f"{self._name}: a ParallelEnv's {method} must return ({', '.join(parts)}).")
        if not (isinstance(result[0], Mapping) and isinstance(result[-1], Mapping)):
            raise TroupeError(f"{self._name}: observations and infos must be dicts with a value for each agent.")
        return result

    def _by_agent(self, what: str, values: Any) -> Mapping[Any, Any]:
        if type(values) is dict and values.keys() <= self._agents.keys():  # A plain dict passes this way sooner.
            return values
        if not isinstance(values, Mapping):
            raise TroupeError(f"{self._name}: {what} must be a dict with a value for each agent, not {values!r:.60}.")
        if unknown := [key for key in values if key not in self._agents]:
            hint = suggestion(repr(unknown[0]), map(repr, self._agents))
            raise TroupeError(
                f"{self._name}: {what} has the key {unknown[0]!r}, but its keys must be among possible_agents.{hint}"
            )
        return values

    def _rewards(self, values: Any) -> dict[Any, float]:
        try:
            return {agent: float(np.asarray(each).item()) for agent, each in self._by_agent("rewards", values).items()}
        except (TypeError, ValueError):
            raise TroupeError(f"{self._name}: each agent's reward must be one number, not {values!r:.80}.") from None

    def _endings(self, agents: Iterable[Any], terminations: Any, truncations: Any) -> dict[Any, Status]:
        terminations = self._by_agent("terminations", terminations)
        truncations = self._by_agent("truncations", truncations)
        ended = [agent for agent in agents if terminations.get(agent) or truncations.get(agent)]
        return {agent: Status.TERMINATED if terminations.get(agent) else Status.TRUNCATED for agent in ended}

    def _joint(self, outcome: _Outcome, rewards: np.ndarray) -> Nest:
        status = [Status.ACTS if a in outcome.acting else outcome.ended.get(a, Status.WAITS) for a in self._agents]
        parts = {str(agent): self._part(agent, outcome, each) for agent, each in zip(self._agents, status, strict=True)}
        observation = {AGENTS: parts, STATUS: np.array(status, np.int32), REWARDS: rewards}
        if WORLD_STATE not in self.observation_space:
            return observation
        # Nothing is learned from the state of a game that is terminated, and some, such as multiwalker, have none.
        if outcome.acting or Status.TRUNCATED in outcome.ended.values():
            self._state = self.env.state()
        return observation | {WORLD_STATE: self._state}

    def _part(self, agent: Any, outcome: _Outcome, status: Status) -> Nest:
        """Returns an agent's observation. One that is away keeps its latest, to bootstrap from at a time limit."""
        spec, seen, info = self._specs[agent], outcome.seen.get(agent), outcome.infos.get(agent) or {}
        if seen is None:
            if status == Status.ACTS or (status == Status.TRUNCATED and agent in self._acted):
                raise TroupeError(f"{self._name} gave no observation for {agent}, which must act or bootstrap on one.")
            seen = self._latest.get(agent, self._blanks[agent])
        elif status == Status.ACTS and (MASK in info) != spec.adds_mask and (spec.adds_mask or spec.may_add_mask):
            raise TroupeError(f"{self._name}: {agent} has '{MASK}' in only some infos. Give it at each reset and step.")
        elif spec.adds_mask:
            seen = spec.with_mask(seen, plain_mask(info[MASK]) if MASK in info else allow_all(spec))
        self._latest[agent] = self._blanks[agent] if status >= Status.TERMINATED else seen
        return seen

    def _spec_of(self, agent: Any, infos: Mapping[Any, Any], reading: Reading) -> EnvironmentSpec:
        """Returns an agent's spec. It may join later, so it has a mask if any agent with the same actions has one."""
        name, actions = f"{self._name}: {agent}", self.env.action_space(agent)
        spec = make_spec(self.env.observation_space(agent), actions, name, reading)
        for other in (agent, *(each for each in infos if each in self._agents)) if spec.may_add_mask else ():
            if MASK in (info := infos.get(other) or {}) and self.env.action_space(other) == actions:
                mask = checked_mask(spec.action, spaces_of_mask(plain_mask(info[MASK])), f"{name}'s action mask")
                return spec.adding_mask(mask)
        return spec

    def _world_state_space(self) -> dict[str, Space]:
        """Returns the part of the observation's spaces for the game's state, if the game offers one."""
        if not callable(getattr(self.env.unwrapped, "state", None)):  # Some games, such as rps, keep data there.
            return {}
        try:
            state = np.asarray(self.env.state())
        except NotImplementedError:  # This is PettingZoo's way to say that there is none.
            return {}
        return {WORLD_STATE: Space.of("Box", state.shape, np.uint8 if state.dtype == np.uint8 else np.float32)}
