"""Step a batch of environments with a policy, and hand the steps to an adder."""

from collections.abc import Callable
from typing import Any

import dm_env
import jax
import numpy as np

from ..environments.batched import BatchedEnvironment
from ..replay.adders import Adder
from ..replay.items import Item, Trajectory
from .compiled_policy import CompiledPolicy
from .variables import VariableClient

_LAST = np.array(dm_env.StepType.LAST, np.int8)


class Actor:
    def __init__(
        self, environment: BatchedEnvironment, policy: CompiledPolicy, variables: VariableClient, adder: Adder
    ) -> None:
        self.environment, self.variables, self.adder, self._policy = environment, variables, adder, policy
        self._first = np.ones(environment.count, bool)
        self.env_steps = 0

    def run(
        self, steps: int, run_steps: int, total_steps: int, should_stop: Callable[[], bool] | None = None
    ) -> Item | None:
        """Step every environment `steps` times, and return the items that this completes.

        `run_steps` of the run's `total_steps` have been taken before; exploration schedules follow them.
        """
        environment, policy, taken = self.environment, self._policy, []
        version = np.full(environment.count, self.variables.version, np.int32)
        for _ in range(steps):
            observation, state = environment.observation, policy.state
            action, extras = policy(observation, run_steps, min(run_steps / total_steps, 1.0))
            step_type, reward, discount, next_observation = environment.step(action)
            last = step_type == _LAST
            taken.append(
                Trajectory(
                    observation, action, reward, discount, self._first, last, next_observation, extras, state, version
                )
            )
            policy.start_episodes(last)
            self._first = last
            self.env_steps += environment.count
            run_steps += environment.count
            if should_stop and should_stop():
                break
        return self.adder.add(jax.tree.map(lambda *rows: np.array(rows), *taken))

    def state(self) -> dict[str, Any]:
        return {
            "environment": self.environment.state(),
            "adder": self.adder.state(),
            "policy_state": jax.tree.leaves(self._policy.state),
            "policy_calls": self._policy.calls,
            "first": self._first,
        }

    def restore(self, state: dict[str, Any], blank_step: Trajectory) -> bool:
        """Return whether the unfinished episodes go on. If not, they end as at a time limit."""
        self.adder.restore(state["adder"], blank_step)
        self._policy.calls = state["policy_calls"]
        if not self.environment.restore(state["environment"]):
            self.adder.end_episodes()
            return False
        self._policy.state = jax.tree.unflatten(jax.tree.structure(self._policy.state), state["policy_state"])
        self._first = state["first"]
        return True
