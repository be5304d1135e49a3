"""Looks through an environment's wrappers for what a run must know of it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

_MOMENT = re.compile(r"(^|_)(mean|var|variance|std|m2)$")
_RUNNING = re.compile(r"(^|_)(count|n|steps|samples|seen|alpha|decay|momentum)$")


class Seeding:
    """Gives every episode a seed, from which a resumed run plays it again.

    Where seeding is slow, only the first reset gets one. ALE, for one, reloads its game when it is seeded.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._is_seeded = env, False
        self._is_slow = is_atari(env) or bool(declared(env, "slow_seeding"))

    def for_reset(self, seed: int) -> int | None:
        """Returns what to pass to the next reset as its seed."""
        if not (self._is_slow and self._is_seeded):
            self._is_seeded = True
            return seed
        if not is_atari(self._env) and hasattr(self._env, "np_random"):
            self._env.np_random = np.random.default_rng(seed)  # this is all that gymnasium.Env does with a seed
        return None


def layers_of(env: Any) -> Iterator[Any]:
    """Yields the outermost wrapper first, and the environment itself last."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (attributes_of(env).get(name) for name in ("env", "_env", "_environment"))
        env = next((each for each in inner if hasattr(each, "step")), None)


def attribute_of(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost layer that has it, or None. gymnasium's wrappers do not pass it on."""
    return next((value for layer in layers_of(env) if (value := getattr(layer, name, None)) is not None), None)


def method_of(env: Any, name: str) -> Callable[..., Any] | None:
    return next(filter(callable, (getattr(layer, name, None) for layer in layers_of(env))), None)


def declared(env: Any, key: str) -> Any:
    """Returns what the environment's `metadata` says under this key, or None."""
    metadata = attribute_of(env, "metadata")
    is_shared = metadata is gymnasium.Env.metadata  # SyncVectorEnv writes its own mode into this default
    return metadata.get(key) if isinstance(metadata, Mapping) and not is_shared else None


@contextlib.contextmanager
def intercepting(env: Any, name: str, change: Callable[[Any], Any]) -> Iterator[None]:
    """Passes each result of a method through `change`. Unlike a wrapper, this hides no attribute from the owner."""
    method, is_own = getattr(env, name), name in vars(env)
    vars(env)[name] = lambda *args, **kwargs: change(method(*args, **kwargs))
    try:
        yield
    finally:
        vars(env).pop(name, None)
        if is_own:
            vars(env)[name] = method


def ends_at_lost_life(env: Any) -> bool:
    """Whether a wrapper reports each lost life of an Atari game as a termination."""
    layers = map(attributes_of, layers_of(env))
    return is_atari(env) and any(each.get("terminal_on_life_loss") or "was_real_done" in each for each in layers)


def stacks_frames(env: Any) -> bool:
    """Whether its observations are those of gymnasium's `FrameStackObservation`, unchanged by any outer wrapper."""
    for layer in layers_of(env):
        if isinstance(layer, gymnasium.wrappers.FrameStackObservation):
            return bool(layer.observation_space == env.observation_space)
        if isinstance(layer, gymnasium.ObservationWrapper):
            break
    return False


def is_atari(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "ale")


def moments_in(names: Iterable[str]) -> list[str]:
    """Returns the names of a mean or variance, if another name is that of the count or rate by which they run."""
    names = list(names)
    return list(filter(_MOMENT.search, names)) if any(map(_RUNNING.search, names)) else []


def attributes_of(thing: Any) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})
