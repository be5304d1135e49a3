"""What the wrappers around an environment do that a run must know of."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium

_MOMENT = re.compile(r"(^|_)(mean|var|variance|std|m2)$")
_RUNNING = re.compile(r"(^|_)(count|n|steps|samples|seen|alpha|decay|momentum)$")


def layers_of(env: Any) -> Iterator[Any]:
    """The outermost wrapper first, and the environment itself last."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (attributes_of(env).get(name) for name in ("env", "_env", "_environment"))
        env = next((each for each in inner if hasattr(each, "step")), None)


def method_of(env: Any, name: str) -> Callable[..., Any] | None:
    """Of the outermost layer that has it. gymnasium's wrappers do not pass methods through."""
    return next(filter(callable, (getattr(layer, name, None) for layer in layers_of(env))), None)


def ends_at_lost_life(env: Any) -> bool:
    """Whether a wrapper reports each lost life of an Atari game as a termination."""
    return is_atari(env) and any(
        attributes_of(layer).get("terminal_on_life_loss") or "was_real_done" in attributes_of(layer)
        for layer in layers_of(env)
    )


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
    """Those that name a mean or variance, if another names the count or rate by which they run."""
    names = list(names)
    return list(filter(_MOMENT.search, names)) if any(map(_RUNNING.search, names)) else []


def names_statistics(names: Iterable[str]) -> bool:
    """Whether these are the fields of a running mean or variance."""
    return bool(moments_in(names))


def attributes_of(thing: Any) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})
