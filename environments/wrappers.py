"""What the wrappers around an environment do that a run must know of."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_MOMENT = re.compile(r"(^|_)(mean|var|variance|std|m2)$")
_RUNNING = re.compile(r"(^|_)(count|n|steps|samples|seen|alpha|decay|momentum)$")


def layers_of(env: Any) -> Iterator[Any]:
    """The outermost wrapper first, and the environment itself last."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (_attributes(env).get(name) for name in ("env", "_env", "_environment"))
        env = next((each for each in inner if hasattr(each, "step")), None)


def normalizer_warnings(env: Any, name: str) -> list[str]:
    warnings = []
    for layer in list(layers_of(env))[:-1]:
        if _keeps_statistics(layer):
            kinds = [kind.__name__ for kind in type(layer).__mro__]
            known = next((f" (a {kind})" for kind in kinds[1:] if kind.startswith("Normalize")), "")
            names = " ".join([*kinds, *_attributes(layer)]).lower()
            cure = (
                "PPO, IMPALA and V-MPO have --normalize-rewards, and every agent --reward-clip"
                if "reward" in names or "return" in names
                else "Every agent has --normalize-observations"
            )
            warnings.append(
                f"{name} is wrapped in {kinds[0]}{known}, whose running statistics no checkpoint holds. Each copy of "
                "the environment starts them afresh, so evaluation, a resumed run and a loaded policy get other "
                f"values than training did. Remove the wrapper. {cure}, which is stored with the run."
            )
    return warnings


def ends_at_lost_life(env: Any) -> bool:
    """Whether a wrapper reports each lost life of an Atari game as a termination."""
    return is_atari(env) and any(
        _attributes(layer).get("terminal_on_life_loss") or "was_real_done" in _attributes(layer)
        for layer in layers_of(env)
    )


def is_atari(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "ale")


def _keeps_statistics(layer: Any) -> bool:
    own = _attributes(layer)
    if own.get("_update_running_mean") is False:  # gymnasium's wrappers, frozen
        return False
    held = [value for value in own.values() if not hasattr(value, "step")]
    return any(map(names_statistics, map(_attributes, (layer, *held))))


def names_statistics(names: Iterable[str]) -> bool:
    """Whether these are the fields of a running mean or variance."""
    names = list(names)
    return any(map(_MOMENT.search, names)) and any(map(_RUNNING.search, names))


def _attributes(thing: Any) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})
