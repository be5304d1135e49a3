"""Environments and runs with one planted flaw each."""

import threading
import time

import numpy as np
from gymnasium import spaces
from toys import Cue, box

from troupe.learners import Loss

RELEASE = threading.Event()


class Flawed(Cue):
    def __init__(self, flaw=None):
        super().__init__(continuous=flaw == "unbounded_actions")
        self.flaw = flaw
        self.action_space = box(1, low=-np.inf, high=np.inf) if self.continuous else self.action_space

    def reset(self, *, seed=None, options=None):
        time.sleep(0.03 * (self.flaw == "slow_resets"))
        return super().reset(seed=None if self.flaw == "unseeded" else seed)

    def step(self, action):
        seen, reward, _, is_over, _ = super().step(5 if self.flaw == "actions_have_no_effect" else action)
        if self.time == 3 and self.flaw == "raises":
            raise KeyError("price")
        if self.time == 3 and self.flaw == "hangs":
            RELEASE.wait(600)
        reward = {"no_reward": 0.0, "nan": np.nan}.get(self.flaw, reward)
        terminates = self.flaw == "time_limit_as_termination"
        return seen, reward, is_over and terminates, is_over and not terminates and self.flaw != "never_ends", {}


class RunningClock(Cue):
    def __init__(self, is_over):
        super().__init__()
        self.is_over, self.total = is_over, 0

    def step(self, action):
        self.total += 1
        return *super().step(action)[:3], self.is_over(self.total, 8), {}


class Ledge(Cue):
    """Each step costs 1, and the last of eight actions ends the episode for nothing more."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(8)

    def step(self, action):
        self.time += 1
        return self.show(), -1.0, action == 7, self.time == 30, {}


class Stale(Cue):
    def reset(self, *, seed=None, options=None):
        self.first, info = super().reset(seed=seed)
        return self.first, info

    def step(self, action):
        return self.first, *super().step(action)[1:]


class Deadline(Cue):
    """It terminates after 8 steps, and shows a clock of the given kind."""

    observation_space = spaces.Dict(cue=box(1), clock=box(2, low=-9, high=9))

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def show(self):
        angle = 2 * np.pi * self.time / {"dial": 8, "short dial": 4}.get(self.clock, 1)
        shown = [8 - self.time, 0] if self.clock == "countdown" else np.round([np.sin(angle), np.cos(angle)], 3)
        return {"cue": super().show(), "clock": np.float32(shown)}

    def step(self, action):
        seen, reward, _, is_over, info = super().step(action)
        return seen, reward, is_over, False, info


class Dials(Cue):
    """Twelve cues must each be matched with one of eight actions, which takes a while to learn."""

    observation_space = spaces.Discrete(12)

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(8)

    def show(self):
        self.cue = int(self.np_random.integers(12))
        return self.cue

    def step(self, action):
        reward, self.time = float(action == self.cue % 8), self.time + 1
        return self.show(), reward, False, self.time == 8, {}


def runaway(step, config, networks, *, original):
    """Pushes all values up, whatever the rewards are."""
    return original(step, config, networks) * 0.0 - networks.q(step.params["q"], step.batch.observation).mean()


def idle(step, config, networks):
    """Learns to take the first action, whatever it sees."""
    q = networks.q(step.params["q"], step.batch.observation)
    return ((q - np.array([0.1, 0])) ** 2).mean()


def not_a_number(step, config, networks, *, original):
    return original(step, config, networks) * np.nan


def turning_round(step, config, networks, *, original):
    """Learns for half of the run, and then learns the opposite."""
    batch = step.batch._replace(reward=step.batch.reward * (1 - 2 * (step.progress > 0.5)))
    return original(type(step)(**vars(step) | {"batch": batch}), config, networks)


def one_action(step, config, networks, *, original):
    """Makes a policy sure of its first action, whatever that earns."""
    policy = networks.unroll(step.params["network"], step.batch).policy
    return original(step, config, networks) * 0.0 + Loss(-policy.log_prob(0 * step.batch.action).mean())


def full_throttle(step, config, networks):
    return -networks.policy(step.params["policy"], step.batch.observation).mean()


def give_up(run, row):
    if row["steps"] > 100:
        raise RuntimeError("the licence has expired")
