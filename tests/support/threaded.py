"""Environments for actor threads: ones that dawdle, that know their thread, and that fail in one thread alone."""

import random
import threading
import time

import gymnasium
import numpy as np
import toys

closed = []  # the threads that made and closed each `AtHome`
release = threading.Event()


class Dawdling(toys.Cue):
    """Its delays follow no seed."""

    def step(self, action):
        time.sleep(random.SystemRandom().choice([0, 0, 0, 0.004]))
        return super().step(action)


class AtHome(toys.Cue):
    """Like one with an OpenGL context, it works only on the thread that made it."""

    def __init__(self):
        super().__init__()
        self.home, self.pay = threading.current_thread().name, 1.0

    def step(self, action):
        assert threading.current_thread().name == self.home
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest

    def set_pay(self, pay):
        assert threading.current_thread().name == self.home
        self.pay = pay

    def close(self):
        closed.append((self.home, threading.current_thread().name))


def pay_double(run, row):
    if row["steps"] == 64:
        run.call_environments("set_pay", 2.0)


class FailsInActor1(AtHome):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        observation, *rest = super().step(action)
        self.steps += 1
        if self.home == "actor 1" and self.steps == 60 and not release.is_set():
            if self.fault == "crash":
                raise RuntimeError("the simulator exploded")
            if self.fault == "exit":
                raise SystemExit(0)
            while self.fault == "spin":
                time.sleep(0.01)
            if self.fault == "block":
                release.wait()
            observation = observation * np.nan
        return observation, *rest


class Film(toys.PixelCue):
    """Episodes of uneven length, in frames without a channel."""

    observation_space = toys.box(40, 40, low=0, high=255, dtype=np.uint8)

    def show(self):
        return np.pad(super().show()[..., 0], (0, 28))

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, self.np_random.random() < 0.02, self.time >= 40, info


def stacked_film():
    return gymnasium.wrappers.FrameStackObservation(Film(), 4)


def in_colour():
    space = toys.box(3, 40, 40, low=0, high=255, dtype=np.uint8)
    return gymnasium.wrappers.TransformObservation(Film(), lambda x: np.stack([x, x // 2, x // 3]), space)
