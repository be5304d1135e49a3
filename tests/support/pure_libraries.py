"""Environments of the libraries written in JAX, as their users make them."""

import jax.numpy as jnp


def search_and_rescue():
    """Two searchers that see far among many targets, so that most steps pay."""
    from jumanji.environments import SearchAndRescue
    from jumanji.environments.swarms.search_and_rescue.generator import RandomGenerator
    from jumanji.wrappers import MultiToSingleWrapper

    return MultiToSingleWrapper(
        SearchAndRescue(target_contact_range=0.2, time_limit=4, generator=RandomGenerator(2, 60))
    )


def snake():
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    return AutoResetWrapper(jumanji.make("Snake-v1", time_limit=2))


def old_gymnax(ends_at=99):
    """As written for gymnax 0.0: `step_env` calls the time limit an ending. It observes the time."""
    from gymnax.environments import environment, spaces

    class Old(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=3)

        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(0)

        def step_env(self, key, state, action, params):
            state = environment.EnvState(state.time + 1)
            return jnp.full(1, state.time, jnp.float32), state, 1.0, self.is_terminal(state, params), {}

        def is_terminal(self, state, params):
            return (state.time >= params.max_steps_in_episode) | (state.time == ends_at)

        def observation_space(self, params):
            return spaces.Box(0, 99, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

    return Old()


class Doubled:
    """A wrapper with a base class of its own, which knows nothing of `final_observation`."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, key, state, action, params=None):
        observation, *rest = self._env.step(key, state, action, params)
        return 2 * observation, *rest


def doubled(five_values=False):
    from gymnax.wrappers.compat import LegacyStepAPIWrapper
    from gymnax.wrappers.purerl import LogWrapper

    return Doubled(LegacyStepAPIWrapper(old_gymnax())) if five_values else LogWrapper(Doubled(old_gymnax()))


def own_five_values():
    class Hides(type(old_gymnax())):
        def step(self, key, state, action, params=None):
            observation, state, reward, terminated, truncated, _ = super().step(key, state, action, params)
            return observation, state, reward, terminated | truncated, {}

    return Hides()


def xland(rulesets=1):
    """Each ruleset's goal is to hold a ball of a colour of its own."""
    import jax
    import xminigrid
    from xminigrid.core.constants import TILES_REGISTRY, Tiles
    from xminigrid.core.goals import AgentHoldGoal
    from xminigrid.wrappers import GymAutoResetWrapper, RulesAndGoalsObservationWrapper

    env, params = xminigrid.make("XLand-MiniGrid-R1-9x9")
    balls = [TILES_REGISTRY[Tiles.BALL, colour + 1] for colour in range(rulesets)]
    each = [params.ruleset.replace(goal=AgentHoldGoal(ball).encode(), init_tiles=ball[None]) for ball in balls]
    ruleset = each[0] if rulesets == 1 else jax.tree.map(lambda *rows: jnp.stack(rows), *each)
    return RulesAndGoalsObservationWrapper(GymAutoResetWrapper(env)), params.replace(ruleset=ruleset)
