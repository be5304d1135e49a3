"""Makes environments by their gymnasium id, and checks the arguments that the user gives a factory."""

import contextlib
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ...runtime.errors import TroupeError, import_extra, nearest, suggestion

# Each value is a module, and Troupe's extra that supplies it.
_EXTRAS_BY_ENTRY_POINT = {"envs.mujoco": ("mujoco", "mujoco"), "envs.box2d": ("Box2D", "box2d")}
_HIGHWAY_IDS = r"(exit|highway|intersection|lane-keeping|merge|parking|racetrack|roundabout|two-way|u-turn)-"
_PACKAGES_BY_ID = {  # these register their ids when they are imported
    r"(MiniGrid|BabyAI)-": ("minigrid", "minigrid"),
    r"(Fetch|Hand(Reach|Manipulate)|(Point|Ant)Maze_|AdroitHand|FrankaKitchen)": ("gymnasium_robotics", "robotics"),
    _HIGHWAY_IDS: ("highway_env", "highway"),
}
_KNOWN_SUITES = ("gymnasium.", "ale_py.", *(f"{module}." for module, _ in _PACKAGES_BY_ID.values()))
_NO_VELOCITY = "troupe/CartPoleNoVelocity-v1"


class UnknownIdError(TroupeError):
    """No environment is registered under an id in this process."""


def find_registered(name: str) -> EnvSpec | None:
    """Returns an id's entry in gymnasium's registry. An id without a version stands for the latest."""
    versions = [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def make_registered(name: str, arguments: Mapping[str, Any]) -> gymnasium.Env:
    if name == _NO_VELOCITY:
        env: Any = make_registered("CartPole-v1", arguments)
        positions = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
        return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], positions)
    spec, arguments = find_registered(name) or _find_in_packages(name), dict(arguments)
    _import_matching(_EXTRAS_BY_ENTRY_POINT, lambda pattern: pattern in str(spec.entry_point), name)
    limit = step_limit(arguments.pop("max_episode_steps", None))
    try:
        check_arguments(_factory_of(spec), spec.kwargs | arguments, name)
        with hiding_mujoco_deprecations() if "envs.mujoco" in str(spec.entry_point) else contextlib.nullcontext():
            return gymnasium.make(spec.id, limit, disable_env_checker=True, **arguments)  # Troupe checks every step
    except (gymnasium.error.Error, ImportError) as error:
        raise TroupeError(f"cannot make {name}: {error}") from error
    except AssertionError as error:
        if not str(spec.entry_point).startswith("gymnasium_robotics") or str(error):
            raise
        raise TroupeError(f"cannot make {name}. It needs MuJoCo below 3.12, as the `robotics` extra has it.") from error
    except TypeError as error:
        if "gymnasium.Env" not in str(error):
            raise
        raise TroupeError(f"{name} is not a gymnasium.Env; it may use the old gym interface. {error}") from None


def step_limit(limit: Any) -> int | None:
    """Checks `max_episode_steps` as the user gave it. -1 removes a registered limit."""
    if limit is not None and not (isinstance(limit, int | float) and limit % 1 == 0 and (limit > 0 or limit == -1)):
        raise TroupeError(f"env_args: max_episode_steps must be a whole number above 0, unquoted, not {limit!r}.")
    return int(limit) if limit else None


def check_task(suite: str, task: str, tasks: Iterable[str]) -> None:
    """Refuses a task that the suite lacks, and suggests the nearest one."""
    if (name := f"{suite}/{task}") not in (names := [f"{suite}/{each}" for each in tasks]):
        raise TroupeError(f"{suite} has no environment '{task}'.{suggestion(name, names)}")


def check_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], name: str) -> None:
    """Refuses arguments that the factory does not take, and text where its default is a number."""
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        unknown = [key for key in arguments if key not in signature.parameters]
        hint = suggestion(unknown[0], signature.parameters) if unknown else ""
        raise TroupeError(f"env_args do not fit {name}: {error}.{hint}") from None
    for key in arguments.keys() & signature.parameters.keys():
        if isinstance(arguments[key], str) and isinstance(default := signature.parameters[key].default, int | float):
            raise TroupeError(
                f"env_args: {key} is the text '{arguments[key]}', but {name} takes a value like {default}, unquoted."
            )


def takes_keyword(factory: Callable[..., Any], argument: str) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(each.name == argument or each.kind is each.VAR_KEYWORD for each in parameters)


def registered_takes(name: str, argument: str) -> bool:
    """Whether an id takes one of Troupe's own arguments. The known suites take any keyword, only to fail on it."""
    spec = find_registered(name)
    if spec is None or str(spec.entry_point).startswith(_KNOWN_SUITES):
        return False
    return takes_keyword(_factory_of(spec), argument)


@contextlib.contextmanager
def hiding_mujoco_deprecations() -> Iterator[None]:
    """Hides warnings about the suites' model files, which MuJoCo would print and log for every environment."""
    mujoco = sys.modules["mujoco"]
    own = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(own or (lambda text: "deprecated" in text or print(f"MuJoCo: {text}", file=sys.stderr)))
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(own)


def _factory_of(spec: EnvSpec) -> Any:
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _import_matching(extras: Mapping[str, tuple[str, str]], matches: Callable[[str], Any], name: str) -> None:
    for pattern in filter(matches, extras):
        with warnings.catch_warnings(action="ignore"):
            import_extra(*extras[pattern], name)


def _find_in_packages(name: str) -> EnvSpec:
    _import_matching(_PACKAGES_BY_ID, lambda pattern: re.match(pattern, name), name)
    if spec := find_registered(name):
        return spec
    match = nearest(name, [*gymnasium.registry, _NO_VELOCITY])
    advice = f"Did you mean {match}?" if match else "For your own, write MODULE:ID or MODULE:FACTORY."
    _refuse_other_atari_id(name)
    raise UnknownIdError(f"there is no environment '{name}'. {advice}")


def _refuse_other_atari_id(name: str) -> None:
    """Says what an id such as Pong-v4 is, if it names a game."""
    match = re.fullmatch(r"(\w+?)(-ram)?(Deterministic)?-v\d", name)
    if not match or not importlib.util.find_spec("ale_py"):
        return
    import_extra("ale_py", "atari", name)
    if (current := f"ALE/{match[1]}-v5") in gymnasium.registry:
        choices = f"{current} --env-args obs_type=ram" if match[2] else current
        if not match[2] and (plain := f"{match[1]}NoFrameskip-v4") in gymnasium.registry:
            choices += f", or {plain} for no sticky actions"
        raw = f" ale_py:{name} gives its frames unprocessed." if name in gymnasium.registry else ""
        raise TroupeError(f"{name} names an Atari game, by an id that Troupe does not preprocess. Use {choices}.{raw}")
