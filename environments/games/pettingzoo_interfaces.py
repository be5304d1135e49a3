"""Step a game through either of PettingZoo's interfaces as its documented loop does, and check what it reports."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import TroupeError, suggestion
from ..specs.game import Status

Seen = dict[Any, Any]  # observations, by PettingZoo's own names of agents


class Outcome(NamedTuple):
    """What a reset or a step gave, by PettingZoo's own names of agents."""

    acting: list[Any]  # the agents that are to act next; none if the game is over
    seen: Seen
    infos: Mapping[Any, Any]
    rewards: Mapping[Any, float]
    ended: Mapping[Any, Status]  # the agents that this step ended


class _Interface:
    def __init__(self, env: Any, name: str) -> None:
        self._env, self._name, self._agents = env, name, dict.fromkeys(env.possible_agents)

    def _by_agent(self, what: str, values: Any) -> Mapping[Any, Any]:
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
        return {
            agent: Status.TERMINATED if terminations.get(agent) else Status.TRUNCATED
            for agent in agents
            if terminations.get(agent) or truncations.get(agent)
        }


class ParallelInterface(_Interface):
    """Steps a `ParallelEnv`. An agent that leaves `agents` without having ended waits, and may come back."""

    def reset(self, seed: int | None) -> Outcome:
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TroupeError(f"{self._name}: a ParallelEnv's reset must return (observations, infos).")
        self._present = set(self._env.agents)  # the agents that have joined and not ended
        return self._outcome(*result, {}, {})

    def step(self, actions: Mapping[Any, Any]) -> Outcome:
        result = self._env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise TroupeError(
                f"{self._name}: a ParallelEnv's step must return (observations, rewards, terminations, truncations, "
                "infos)."
            )
        seen, rewards, terminations, truncations, infos = result
        ended = self._endings(self._present.union(self._env.agents), terminations, truncations)
        if staying := [agent for agent in self._env.agents if agent in ended]:
            raise TroupeError(
                f"{self._name}: {staying[0]} is {ended[staying[0]].name.lower()}, but is still in `agents`, so it is "
                "unclear whether it is to act. Remove it from `agents` in the step that ends it; it may return in a "
                "later step. If it is to go on at once, leave its termination and truncation False."
            )
        self._present = self._present.union(self._env.agents).difference(ended)
        return self._outcome(seen, infos, self._rewards(rewards), ended)

    def _outcome(self, seen: Any, infos: Any, rewards: Mapping[Any, float], ended: Mapping[Any, Status]) -> Outcome:
        if not (isinstance(seen, Mapping) and isinstance(infos, Mapping)):
            raise TroupeError(f"{self._name}: observations and infos must be dicts with a value for each agent.")
        return Outcome(list(self._env.agents), dict(seen), infos, rewards, ended)


class TurnsInterface(_Interface):
    """Steps an `AECEnv`. An agent that has ended is owed a step without an action, which is no step of the game.

    A game may pay through `rewards`, through `last()`, or through both if they agree.
    """

    def reset(self, seed: int | None) -> Outcome:
        env = self._env
        env.reset(seed=seed)
        self._owed: dict[Any, float] = {}  # what `rewards` has paid each agent since it was last selected
        self._fills_rewards = False
        return Outcome(self._mover(), {agent: env.observe(agent) for agent in env.agents}, env.infos, {}, {})

    def step(self, actions: Mapping[Any, Any]) -> Outcome:
        env, (action,), were_there = self._env, actions.values(), set(self._env.agents)
        env.step(action)
        rewards, infos = self._rewards(getattr(env, "rewards", {})), dict(env.infos)
        for agent, reward in rewards.items():
            self._owed[agent] = self._owed.get(agent, 0.0) + reward
        self._fills_rewards |= any(rewards.values())
        over = self._endings(were_there.union(env.agents), env.terminations, env.truncations)
        seen = {agent: env.observe(agent) for agent in over if agent in env.agents or over[agent] == Status.TRUNCATED}
        retired = set()
        while env.agents:
            agent = env.agent_selection
            rewards[agent] = rewards.get(agent, 0.0) + self._paid_through_last_alone(agent)
            if not (ending := self._endings([agent], env.terminations, env.truncations)):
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
        # An ending counts once its agent has been selected or removed, since `last()` may pay it until then.
        ended = {agent: status for agent, status in over.items() if agent in retired or agent not in env.agents}
        # The agents that wait are observed too: they bootstrap from this if the game is cut short.
        seen |= {agent: env.observe(agent) for agent in env.agents}
        return Outcome(self._mover(), seen, infos, rewards, ended)

    def _mover(self) -> list[Any]:
        return [self._env.agent_selection] if self._env.agents else []

    def _paid_through_last_alone(self, agent: Any) -> float:
        """Return what `last()` pays the selected agent, unless `rewards` has paid that already."""
        owed = self._owed.pop(agent, 0.0)
        try:
            told = self._rewards({agent: self._env.last(False)[1]})[agent]
        except AttributeError as error:
            if error.name != "_cumulative_rewards":
                raise
            return 0.0  # the game keeps no sums for `last()`, so it pays through `rewards` alone
        if not told or math.isclose(told, owed, rel_tol=1e-4, abs_tol=1e-5):
            return 0.0
        if self._fills_rewards:
            raise TroupeError(
                f"{self._name}: last() pays {agent} {told:g}, but `rewards` has paid it {owed:g} since its last move. "
                "Make them agree: in step, set the mover's `_cumulative_rewards` to 0, set `rewards` to what this "
                "step pays, and call `_accumulate_rewards()`."
            )
        return told
