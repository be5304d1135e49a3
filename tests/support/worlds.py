"""Small environments that say more than observation and reward, or that hold something."""

import os
import signal
import time
import uuid
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

BLANK = np.zeros(1, np.float32)


class World(gymnasium.Env):
    """A constant observation, two actions, and episodes of four steps."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.change()
        return self.observe(), self.info()

    def step(self, action):
        reward = float(self.pay(action))
        self.time += 1
        self.change()
        return self.observe(), reward, self.time == 4, False, self.info()

    def change(self):
        pass

    def observe(self):
        return BLANK

    def info(self):
        return {}

    def pay(self, action):
        return 0


def _one_hots(*pairs):
    return [np.eye(count, dtype=np.int8)[chosen] for count, chosen in pairs]


DIALS, SWITCHES = spaces.MultiDiscrete([2, 3, 4], start=[0, 1, 0]), spaces.MultiBinary(3)
MIXED = spaces.Dict({"door": spaces.Discrete(3), "push": spaces.Box(-1, 1, (2,)), "turn": DIALS})


def _dials(action):
    return _one_hots(*zip(DIALS.nvec, action - DIALS.start, strict=True))


# An action space, and the mask that allows a given action alone.
FORMS = {
    "one choice": (spaces.Discrete(4, start=2), lambda action: _one_hots((4, action - 2))[0]),
    "dials, flat": (DIALS, lambda action: np.concatenate(_dials(action))),
    "dials, a tuple": (DIALS, lambda action: tuple(_dials(action))),
    "switches, off and on": (SWITCHES, lambda action: np.concatenate(_one_hots(*((2, bit) for bit in action)))),
    "dict": (MIXED, lambda action: {"door": np.arange(3) == action["door"], "turn": tuple(_dials(action["turn"]))}),
    "dict, flat": (MIXED, lambda action: np.concatenate([*_one_hots((3, action["door"])), *_dials(action["turn"])])),
    "tuple": (
        spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,)), spaces.Discrete(3)]),
        lambda action: tuple(_one_hots((2, action[0]), (3, action[2]))),
    ),
}


def _space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict({key: _space_of(part) for key, part in mask.items()})
    return spaces.Tuple(map(_space_of, mask)) if isinstance(mask, tuple) else spaces.MultiBinary(len(mask))


class Masked(World):
    """One random action is allowed at each step. Any other pays 1, or with `strict` is an error."""

    def __init__(self, form="one choice", where="info", strict=False):
        self.action_space, self.mask_for = FORMS[form]
        self.where, self.strict = where, strict
        if where == "observation":
            mask_space = _space_of(self.mask_for(self.action_space.sample()))
            self.observation_space = spaces.Dict({"x": World.observation_space, "action_mask": mask_space})
        if where == "method":
            self.action_masks = lambda: self.mask

    def change(self):
        self.action_space.seed(int(self.np_random.integers(2**31)))
        self.mask = self.mask_for(self.action_space.sample())

    def observe(self):
        return {"x": BLANK, "action_mask": self.mask} if self.where == "observation" else BLANK

    def info(self):
        gives = (
            self.where == "info" or (self.where == "steps" and self.time) or (self.where == "resets" and not self.time)
        )
        return {"action_mask": self.mask} if gives else {}

    def pay(self, action):
        is_masked = str(self.mask_for(action)) != str(self.mask)
        assert not (is_masked and self.strict), "a masked action was taken"
        return is_masked


gymnasium.register("Masked-v0", Masked, max_episode_steps=3)


class FixedMask(World):
    """Always gives the same mask."""

    def __init__(self, mask, action="switches"):
        self.mask = mask
        unsorted = spaces.Dict([("turn", spaces.Discrete(2)), ("door", spaces.Discrete(3))])
        self.action_space = {"switches": SWITCHES, "dials": DIALS, "unsorted": unsorted}[action]

    def info(self):
        return {"action_mask": self.mask}


class Bytes(World):
    """Shows `first` at a reset. Then the right action is shown as the code 1 or 2."""

    def __init__(self, shape=(3,), first=2):
        self.observation_space, self.first = spaces.Box(0, 255, tuple(shape), np.uint8), first

    def change(self):
        self.right = int(self.np_random.integers(2))

    def observe(self):
        return np.full(self.observation_space.shape, 1 + self.right if self.time else self.first, np.uint8)

    def pay(self, action):
        return self.time > 0 and action == self.right


class Licensed(World):
    """Holds a file in `folder` until `close` has finished. At most `seats` can be held, and `fault` spoils `close`."""

    def __init__(self, folder="seats", closing=0.0, seats=100, fault=None):
        Path(folder).mkdir(exist_ok=True)
        if len(os.listdir(folder)) >= seats:
            raise RuntimeError("no seat is free")
        self.file, self.closing, self.fault = Path(folder, uuid.uuid4().hex).absolute(), closing, fault
        self.file.touch()
        if fault == "space":
            self.observation_space = spaces.Text(5)

    def pay(self, action):
        if self.fault == "hang":
            time.sleep(3600)
        return action

    def close(self):
        if self.fault == "interrupt" and len(os.listdir(self.file.parent)) == 2:
            signal.raise_signal(signal.SIGINT)
        time.sleep(self.closing)
        self.file.unlink()
        if self.fault == "raise":
            raise RuntimeError("the licence server is down")


class NotesSeeds(World):
    """Notes the seed of every reset."""

    def __init__(self, slow_seeding=False):
        self.metadata, self.seeds = {"slow_seeding": slow_seeding}, []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def observe(self):
        return self.np_random.random(1, np.float32)


def own_breakout(by_life=False):
    import ale_py

    gymnasium.register_envs(ale_py)
    game = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    return gymnasium.wrappers.AtariPreprocessing(game, terminal_on_life_loss=by_life)


class Reporting(World):
    """Step t reports a cost of t, and `last` at the end only. Every fourth episode succeeds."""

    def __init__(self, cost=None, failures_say_so=True, continuous=False):
        self.cost, self.failures_say_so, self.episodes = cost, failures_say_so, 0
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else World.action_space

    def pay(self, action):
        self.episodes += self.time == 0
        return 2 * (self.time + 1)

    def info(self):
        info = {
            "cost": self.time if self.cost is None else self.cost,
            "parts": {"heat": np.float32([0.5])},
            "name": "x",
        }
        info |= {"draw": self.np_random.random()} | ({"early": 1} if self.time == 1 else {})
        if self.time < 4:
            return info
        succeeds = self.episodes % 4 == 0
        return info | {"last": 7} | ({"is_success": np.bool_(succeeds)} if succeeds or self.failures_say_so else {})


class Wordy(Bytes):
    """`Bytes`, among parts that are text."""

    def __init__(self, as_tuple=False):
        super().__init__()
        self.as_tuple, self.codes = as_tuple, self.observation_space
        inner = spaces.Dict({"codes": self.codes, "label": spaces.Text(9)})
        parts = {"mission": spaces.Text(9), "view": inner}
        self.observation_space = spaces.Tuple(parts.values()) if as_tuple else spaces.Dict(parts)

    def observe(self):
        view = {"codes": np.full(3, 1 + self.right, np.uint8), "label": "door"}
        return ("go", view) if self.as_tuple else {"mission": "go", "view": view}


class MaskedAndReporting(Masked):
    def __init__(self):
        super().__init__("dict", "method", strict=True)

    def info(self):
        return {"cost": self.time, "is_success": self.time == 4}
