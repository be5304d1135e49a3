"""The task of bit_flipping.py, written in JAX. Acting, hindsight and learning are then one compiled program."""

from typing import Any

import jax
import jax.numpy as jnp
from bit_flipping import SETTINGS
from gymnasium import spaces

from troupe.environments import PureStep
from troupe.experiments import Result, train

Observation = dict[str, jax.Array]
State = tuple[Observation, jax.Array]  # and the steps so far


class BitFlipping:
    def __init__(self, bits: int = 20) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-1, 1, (bits,)))
        )

    def reset(self, key: jax.Array) -> tuple[State, Observation]:
        bits, goal = jax.random.rademacher(key, (2, self.bits), jnp.float32)
        observation = {"achieved_goal": bits, "desired_goal": goal}
        return (observation, jnp.int32(0)), observation

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, PureStep]:
        before, time = state
        bits, goal = before["achieved_goal"].at[action].multiply(-1), before["desired_goal"]
        observation, is_success = before | {"achieved_goal": bits}, self.compute_terminated(bits, goal, {})
        reward, is_late = self.compute_reward(bits, goal, {}), time + 1 == self.bits
        return (observation, time + 1), PureStep(observation, reward, is_success, is_late, {"is_success": is_success})

    def compute_reward(self, achieved_goal: jax.Array, desired_goal: jax.Array, info: Any) -> jax.Array:
        return jnp.where(self.compute_terminated(achieved_goal, desired_goal, info), 0.0, -1.0)

    def compute_terminated(self, achieved_goal: jax.Array, desired_goal: jax.Array, info: Any) -> jax.Array:
        return (achieved_goal == desired_goal).all()


def main(bits: int = 20, **changes: Any) -> Result:
    return train("dqn", BitFlipping, env_args={"bits": bits}, **{"hindsight": 4} | SETTINGS | changes)


if __name__ == "__main__":
    main()
