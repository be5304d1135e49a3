"""From the text of `--env` to an environment."""

import contextlib
import inspect
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from ..runtime.errors import TroupeError, nearest, suggestion
from ..runtime.extras import import_extra
from ..runtime.references import import_module, resolve
from .adapters import Environment, adapt

_EXTRAS_BY_ENTRY_POINT = {"envs.mujoco": ("mujoco", "mujoco"), "envs.box2d": ("Box2D", "box2d")}
_ATARI_PREPROCESSING = ("noop_max", "frame_skip", "screen_size", "terminal_on_life_loss", "grayscale_obs")


@dataclass(frozen=True)
class EnvironmentSource:
    """All that a process needs to make the environment again."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    render: bool = False

    def make(self, seed: int) -> Environment:
        suite, _, task = self.name.partition("/")
        module, colon, attribute = self.name.partition(":")
        if suite == "dm_control":
            env = _dm_control(task, self.arguments, seed)
        elif suite == "bsuite":
            env = _bsuite(task, self.arguments, seed)
        elif not colon:
            env = self._registered(self.name)
        elif re.search(r"/|-v\d+$", attribute):
            import_module(module)
            env = self._registered(attribute)
        else:
            env = self._from_factory(attribute, seed)
        return adapt(env, self.name)

    def _from_factory(self, attribute: str, seed: int) -> Any:
        try:
            factory = resolve(self.name)
        except TroupeError:
            if any(spec.name == attribute for spec in gymnasium.registry.values()):
                return self._registered(attribute)
            raise
        if not callable(factory):
            raise TroupeError(f"{self.name} must be a function or class that makes an environment.")
        accepted = inspect.signature(factory).parameters
        offered = {"seed": seed} | ({"render_mode": "rgb_array"} if self.render else {})
        arguments = {key: value for key, value in offered.items() if key in accepted} | dict(self.arguments)
        check_arguments(factory, arguments, self.name)
        return factory(**arguments)

    def _registered(self, name: str) -> gymnasium.Env:
        arguments = dict(self.arguments) | ({"render_mode": "rgb_array"} if self.render else {})
        if name == "troupe/CartPoleNoVelocity-v1":
            env = _make("CartPole-v1", arguments)
            full = env.observation_space
            positions = gymnasium.spaces.Box(full.low[::2], full.high[::2])  # type: ignore[attr-defined]
            return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], positions)
        return _atari(name, arguments) if name.startswith("ALE/") or "NoFrameskip" in name else _make(name, arguments)


def check_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], name: str) -> None:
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


def _make(name: str, arguments: Mapping[str, Any]) -> gymnasium.Env:
    versions = [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        match = nearest(name, [*gymnasium.registry, "troupe/CartPoleNoVelocity-v1"])
        advice = f"Did you mean {match}?" if match else "For your own, write MODULE:ID or MODULE:FACTORY."
        raise TroupeError(f"there is no environment '{name}'. {advice}")
    spec = max(versions, key=lambda spec: spec.version or 0)
    for entry_point, (module, extra) in _EXTRAS_BY_ENTRY_POINT.items():
        if entry_point in str(spec.entry_point):
            with warnings.catch_warnings(action="ignore"):
                import_extra(module, extra, name)
            if module == "mujoco":
                _hide_mujoco_deprecations()
    try:
        factory: Any = spec.entry_point
        factory = gymnasium.envs.registration.load_env_creator(factory) if isinstance(factory, str) else factory
        own_arguments = dict(arguments)
        limit = own_arguments.pop("max_episode_steps", None)
        if limit is not None and not (isinstance(limit, int | float) and limit % 1 == 0 and (limit > 0 or limit == -1)):
            raise TroupeError(f"env_args: max_episode_steps must be a whole number above 0, unquoted, not {limit!r}.")
        check_arguments(factory, spec.kwargs | own_arguments, name)
        # Troupe checks every step itself, a batch at a time.
        return gymnasium.make(spec.id, int(limit) if limit else None, disable_env_checker=True, **own_arguments)
    except (gymnasium.error.Error, ImportError) as error:
        raise TroupeError(f"cannot make {name}: {error}") from error
    except TypeError as error:
        if "gymnasium.Env" not in str(error):
            raise
        raise TroupeError(f"{name} is not a gymnasium.Env; it may use the old gym interface. {error}") from None


def _hide_mujoco_deprecations() -> None:
    """They are about gymnasium's model files, and would be printed and logged to a file for every environment."""
    mujoco = sys.modules["mujoco"]
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(lambda text: "deprecated" in text or print(f"MuJoCo: {text}", file=sys.stderr))


class _SeededOnce(gymnasium.Wrapper):
    """Seeding ALE reloads the game, which costs as much as a thousand steps."""

    _seeded = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seed, self._seeded = None if self._seeded else seed, True
        return self.env.reset(seed=seed, options=options)


def _atari(name: str, arguments: dict[str, Any]) -> gymnasium.Env:
    """Four stacked 84x84 grey frames, each the maximum of the last two of four (Mnih et al., 2015)."""
    ale = import_extra("ale_py", "atari", name)
    import_extra("cv2", "atari", name).setNumThreads(0)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    preprocessing = {key: arguments.pop(key) for key in _ATARI_PREPROCESSING if key in arguments}
    stack = arguments.pop("frame_stack", 4)
    env = _make(name, {"frameskip": 1, "obs_type": "grayscale"} | arguments)
    env = gymnasium.wrappers.AtariPreprocessing(env, **preprocessing)
    return _SeededOnce(gymnasium.wrappers.FrameStackObservation(env, stack))


def _dm_control(task: str, arguments: Mapping[str, Any], seed: int) -> Any:
    if "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "disable")
    suite = import_extra("dm_control.suite", "dm-control", f"dm_control/{task}")
    tasks = {f"{domain}-{name}": (domain, name) for domain, name in suite.ALL_TASKS}
    if task not in tasks:
        hint = suggestion(f"dm_control/{task}", [f"dm_control/{known}" for known in tasks])
        raise TroupeError(f"dm_control has no DOMAIN-TASK '{task}'.{hint}")
    domain, name = tasks[task]
    check_arguments(getattr(suite, domain).SUITE[name], arguments, f"dm_control/{task}")
    return suite.load(domain, name, task_kwargs={"random": seed, **arguments})


def _bsuite(task: str, arguments: Mapping[str, Any], seed: int) -> Any:
    bsuite = import_extra("bsuite.bsuite", "bsuite", f"bsuite/{task}")
    settings = import_extra("bsuite.sweep", "bsuite", f"bsuite/{task}").SETTINGS
    task = task if "/" in task else f"{task}/0"
    if task not in settings:
        hint = suggestion(f"bsuite/{task}", [f"bsuite/{known}" for known in settings])
        raise TroupeError(f"bsuite has no environment '{task}'.{hint}")
    factory = bsuite.EXPERIMENT_NAME_TO_ENVIRONMENT[task.partition("/")[0]]
    chosen = dict(settings[task])
    if "seed" in inspect.signature(factory).parameters:
        chosen["seed"] = seed
    check_arguments(factory, chosen | dict(arguments), f"bsuite/{task}")
    with contextlib.redirect_stdout(io.StringIO()):
        return factory(**chosen | dict(arguments))
