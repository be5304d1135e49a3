"""The share of the time that environments run, beside a device that is only slept through: `python stand_in.py`.

A batch of environments takes all the cores for a step, so batches step one at a time. The device makes one call at a
time, and each call of the policy or the learner takes as long as a step.
The rounds are those of the accelerator presets.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from unittest import mock

import gymnasium
import numpy as np
from console import print_table, run_main

from troupe.actors.compiled_policy import CompiledPolicy
from troupe.configs.catalog import config_type
from troupe.configs.layers import all_settings, preset_for
from troupe.experiments import train
from troupe.learners.compiled_step import CompiledStep
from troupe.learners.device_feed import DeviceFeed

_STEP_SECONDS = 0.02
_STEPS_BEFORE, _STEPS_WATCHED = 256, 640  # of each environment. The first are for compiling, and for filling replay
_TINY = {"hidden_sizes": [8], "eval_episodes": 0, "loggers": [], "log_every": 10**9}
WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "PPO, one actor, no lag": ("ppo", {"actors": 0, "policy_lag": 0}),
    "PPO": ("ppo", {}),
    "PQN": ("pqn", {}),
    "IMPALA": ("impala", {}),
    "DQN": ("dqn", {"min_replay_size": 512, "replay_size": 10_000}),
}


class Sleepers(gymnasium.vector.VectorEnv):
    single_observation_space, single_action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)
    metadata: ClassVar = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
    cores, spans = threading.Lock(), list[tuple[float, float]]()

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return np.zeros((self.num_envs, 4), np.float32), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        with self.cores:
            began = time.monotonic()
            time.sleep(_STEP_SECONDS)
            self.spans.append((began, time.monotonic()))
        never = np.zeros(self.num_envs, bool)
        return self.reset()[0], np.zeros(self.num_envs), never, never, {}


@contextlib.contextmanager
def sleeping_device(calls: list[tuple[type, str]]) -> Iterator[None]:
    device = threading.Lock()

    def slowed(call: Callable[..., Any]) -> Callable[..., Any]:
        def slow(*arguments: Any) -> Any:
            with device:
                time.sleep(_STEP_SECONDS)
            return call(*arguments)

        return slow

    with contextlib.ExitStack() as patches:
        for owner, name in calls:
            patches.enter_context(mock.patch.object(owner, name, slowed(getattr(owner, name))))
        yield


def busy_share(agent: str, changes: dict[str, Any], calls: list[tuple[type, str]]) -> float:
    preset = preset_for(agent, "ALE/Pong-v5", "accelerator").convert(all_settings(config_type(agent)), agent)
    settings = preset | _TINY | changes
    batches = max(settings["actors"], 1)
    settings["steps"] = (_STEPS_BEFORE + _STEPS_WATCHED) * settings["num_envs"] * batches
    Sleepers.spans.clear()
    with tempfile.TemporaryDirectory() as folder, sleeping_device(calls):
        train(agent, Sleepers, out=folder, quiet=True, **settings)
    spans = Sleepers.spans[-_STEPS_WATCHED * batches :]
    return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    networks = [(CompiledPolicy, "__call__"), (CompiledStep, "batches")]
    rows = [
        [name, *(f"{busy_share(*workload, calls):.2f}" for calls in (networks, [*networks, (DeviceFeed, "_run")]))]
        for name, workload in WORKLOADS.items()
    ]
    print_table("workload | environments run | if replay's calls sleep as long", rows)


if __name__ == "__main__":
    run_main(main)
