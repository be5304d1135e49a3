"""Gives a policy that plans the state of its game, and a model in which to try moves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ...actors.policy import Planning, Ply, PolicyInputs
from ...configs.run import RunConfig
from ...environments.games.pure_games import JointGame
from ...environments.pure.opening import open_pure
from ...environments.specs.game import PLANNING_STATE, REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from ...networks.jax_internals import outside_any_trace
from ...replay.items import select
from ..agent import Agent
from .acting import decide
from .team import Team, of_member


class SearchModel:
    """Steps a copy of the game. It makes that on first use, so a loaded policy that does not search needs none."""

    def __init__(self, run: RunConfig, spec: EnvironmentSpec, team: Team, reward_clip: float | None) -> None:
        self._run, self._spec, self._team, self._reward_clip = run, spec, team, reward_clip

    @functools.cached_property
    def _game(self) -> JointGame:
        with outside_any_trace():  # The game must outlive the trace that first asks for it.
            env = open_pure(self._run, self._spec, needs_info=False)
        assert env and env.joint_game
        return env.joint_game

    def planning_at(self, observation: Nest) -> Planning:
        mover = (observation[STATUS] == Status.ACTS).argmax(axis=-1)
        return Planning((jax.vmap(self._game.layout.from_bytes)(observation[PLANNING_STATE]), mover), self._step)

    def search(self, agent: Agent, params: Any, seed: int, seen: Nest, state: Any, player: str, count: Any) -> Nest:
        """Returns a loaded policy's action, given one player's observation and the game's own state."""
        team, key, one = self._team, jax.random.fold_in(jax.random.key(seed), count), jnp.ones(())
        own = map_spaces(lambda space, part: space.observe(part, jnp)[None], team.own_spec.observation, seen)
        planning = Planning(select(self._game.adopt(state), None), self._step)
        step = PolicyInputs(
            params, team.observe_alone(own, player), (), key, one, one, one[None], True, False, planning
        )
        return select(self._raw(decide(agent, step).action), 0)

    def _step(self, key: jax.Array, state: Nest, action: Nest) -> tuple[Nest, Ply]:
        (states, mover), team = state, self._team
        actions = dict.fromkeys(team.agents, self._raw(action))
        states, step = jax.vmap(self._game.planning_step)(jax.random.split(key, len(mover)), states, actions)
        seen = map_spaces(lambda space, part: space.observe(part, jnp), self._spec.observation, step.observation)
        acts = seen[STATUS] == Status.ACTS
        following = jnp.where(acts.any(axis=-1), acts.argmax(axis=-1), mover)
        observation, reward = of_member(team.observe(seen, rank=1), following), of_member(seen[REWARDS].T, mover)
        if self._reward_clip is not None:  # as in the steps that the agent learns from
            reward = reward.clip(-self._reward_clip, self._reward_clip)
        return (states, following), Ply(observation, reward, step.terminated, following == mover)

    def _raw(self, action: Nest) -> Nest:
        return map_spaces(lambda space, part: space.to_raw_action(part, jnp), self._team.spec.action, action)
