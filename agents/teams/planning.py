"""Give a policy the state of its game, and a way to try moves in it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...actors.game_policy import Search
from ...actors.policy import Decision, Planning, Ply, PolicyInputs
from ...configs.run import RunConfig
from ...environments.games.pure_games import JointGame
from ...environments.pure.opening import open_pure
from ...environments.specs.game import PLANNING_STATE, REWARDS, STATUS, Status
from ...environments.specs.spaces import Nest, map_spaces
from ...environments.specs.spec import EnvironmentSpec
from .team import Team


class Planner:
    """It makes an environment of its own when it is first asked, so a policy that does not search needs none."""

    def __init__(self, run: RunConfig, spec: EnvironmentSpec, team: Team) -> None:
        self._run, self._spec, self._team = run, spec, team

    @functools.cached_property
    def game(self) -> JointGame:
        with jax.core.eval_context():  # it must outlive the trace that first asks for it
            env = open_pure(self._run, self._spec, needs_info=False)
        assert env and env.joint_game
        return env.joint_game

    def planning_at(self, observation: Nest) -> Planning:
        mover = (observation[STATUS] == Status.ACTS).argmax(axis=-1)
        return self.planning_from(jax.vmap(self.game.layout.from_bytes)(observation[PLANNING_STATE]), mover)

    def searcher(self, decide: Callable[[PolicyInputs], Decision], params: Any, seed: int) -> Search:
        """For a loaded policy: from one observation and the game's own state to an action."""
        team = self._team

        @functools.partial(jax.jit, static_argnums=2)
        def search(observation: Nest, state: Any, agent: str, count: jax.Array) -> Nest:
            state, mover = self.game.adopt(state)
            own = map_spaces(lambda space, part: space.observe(part, jnp)[None], team.own_spec.observation, observation)
            planning = self.planning_from(jax.tree.map(lambda leaf: leaf[None], state), mover[None])
            key, one = jax.random.fold_in(jax.random.key(seed), count), jnp.ones(())
            step = PolicyInputs(
                params, team.observe_alone(own, agent), (), key, one, one, one[None], True, False, planning
            )
            action = decide(step).action
            return map_spaces(lambda space, part: space.to_raw_action(part, jnp)[0], team.spec.action, action)

        return search

    def planning_from(self, states: Nest, mover: jax.Array) -> Planning:
        return Planning((states, mover.astype(jnp.int32)), self._step)

    def _step(self, key: jax.Array, state: Nest, action: Nest) -> tuple[Nest, Ply]:
        (states, mover), team, spec = state, self._team, self._spec
        raw = map_spaces(lambda space, part: space.to_raw_action(part, jnp), team.spec.action, action)
        keys, rows = jax.random.split(key, len(mover)), jnp.arange(len(mover))
        states, step = jax.vmap(self.game.planning_step)(keys, states, dict.fromkeys(team.agents, raw))
        seen = map_spaces(lambda space, part: space.observe(part, jnp), spec.observation, step.observation)
        acts = seen[STATUS] == Status.ACTS
        following = jnp.where(acts.any(axis=-1), acts.argmax(axis=-1), mover).astype(jnp.int32)
        observation = jax.tree.map(lambda leaf: leaf[following, rows], team.observe(seen, rank=1))
        return (states, following), Ply(observation, seen[REWARDS][rows, mover], step.terminated, following == mover)
