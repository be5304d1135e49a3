"""Makes a traced environment from the text of `--env`, or from an object of any library in JAX."""

import dataclasses
import functools
import inspect
from typing import Any

import dm_env
import gymnasium

from ...configs.run import RunConfig
from ...runtime.errors import TroupeError
from ...runtime.interrupts import release
from ...runtime.user_instances import is_instance_name, require_user_instance, user_instance
from ..games.pure_games import JointGame, Solitaire, is_pure_game
from ..specs.reading import REPEAT, Reading
from ..specs.spec import EnvironmentSpec
from ..suites.registry import step_limit
from ..suites.sources import EnvironmentSource
from .libraries import is_library_function, is_pure_id, library_of, not_on_host
from .parameters import Parametrized, takes_params
from .suites.adapter import NO_LIMIT
from .suites.brax_suite import BraxEnvironment, PlaygroundEnvironment, make_brax, make_playground
from .suites.gridworlds import NavixEnvironment, XMiniGridEnvironment
from .suites.gymnax_suite import CraftaxEnvironment, GymnaxEnvironment, make_gymnax
from .suites.jaxmarl_suite import JaxMARLGame, make_jaxmarl
from .suites.jumanji_suite import adapt_jumanji, make_jumanji
from .suites.pgx_suite import adapt_pgx, make_pgx
from .traced import TracedEnvironment
from .wrappers import refuse_running_statistics

LIMIT = "max_episode_steps"
_ADAPTERS: dict[str | None, Any] = {
    "gymnax": GymnaxEnvironment,
    "pgx": adapt_pgx,
    "jumanji": adapt_jumanji,
    "jaxmarl": JaxMARLGame,
    "brax": BraxEnvironment,
    "playground": PlaygroundEnvironment,
    "craftax": CraftaxEnvironment,
    "navix": NavixEnvironment,
    "xminigrid": XMiniGridEnvironment,
}


def open_pure(run: RunConfig, spec: EnvironmentSpec | None = None, needs_info: bool = True) -> TracedEnvironment | None:
    """Returns the run's environment if it is written in JAX. A user's function is called to find that out."""
    if run.env is None:
        return None
    if run.env_workers:  # The user's function may then be called only in a worker.
        if is_pure_id(run.env):
            raise not_on_host(run.env)
        return None
    return make_pure(EnvironmentSource(run.env, run.env_args, reading=Reading.of(run, spec, needs_info)))


def make_pure(source: EnvironmentSource) -> TracedEnvironment | None:
    is_repeat_given = REPEAT in source.arguments
    source, count = source.without_repeat()
    arguments = dict(source.arguments)
    repeat = count if is_repeat_given and REPEAT not in arguments else None
    if is_pure_id(source.name):
        limit = _take_limit(arguments)
        return adapt_pure(_by_id(source.name, arguments, limit), source.name, source.reading, limit, repeat)
    if is_instance_name(source.name) or user_instance(source.name) is not None:
        env = require_user_instance(source.name)
        return adapt_pure(env, source.name, source.reading) if library_of(env) else None
    factory = source.factory
    if factory is None or (inspect.isclass(factory) and issubclass(factory, gymnasium.Env | dm_env.Environment)):
        return None
    takes_limit = source.takes(LIMIT) and not is_library_function(factory)  # Those take any keyword, but not this.
    limit = None if takes_limit else _take_limit(arguments)
    # Its random numbers come from keys. A seed that varied would make it another environment in each place.
    try:
        env = dataclasses.replace(source, arguments=arguments, render=False).with_count(1).instantiate(seed=0)
    except (KeyError, NotImplementedError, TypeError, ValueError) as error:
        if not is_library_function(factory):  # An error in the user's own code is shown at their line.
            raise
        raise TroupeError(f"env_args do not fit {source.name}: {error}") from None
    if library_of(env):
        return adapt_pure(env, source.name, source.reading, limit, repeat)
    release(env)
    return None


def adapt_pure(
    env: Any, name: str, reading: Reading, limit: int | None = None, repeat: int | None = None
) -> TracedEnvironment:
    """Traces an environment of any library. `limit` and `repeat` replace its own time limit and action repeat."""
    adapted, task_repeat = env, 1
    if adapter := _ADAPTERS.get(library_of(env)):
        adapted = adapter(env, limit, name)
        limit, task_repeat = adapted.time_limit, adapted.action_repeat
        if not repeat and reading.spec and (trained := reading.spec.task_repeat) != task_repeat:
            raise TroupeError(
                f"{name} has an action_repeat of {task_repeat}, but the run was trained with {trained}. To "
                f"evaluate it, add --env-args action_repeat={trained}. To train on, start a new run with --init-from."
            )
        if reading.planning and adapted.hidden:
            raise TroupeError(
                f"{name} hides {adapted.hidden}, but a search plays on from the whole state, and would cheat. Train an "
                "agent that does not plan, such as ppo."
            )
    if is_pure_game(adapted) or reading.planning:
        if reading.randomize or takes_params(adapted):
            raise TroupeError(f"{name}: neither a game for several agents nor planning can have parameters to draw.")
        adapted = JointGame(adapted if is_pure_game(adapted) else Solitaire(adapted, name), name, reading)
    elif reading.randomize or takes_params(adapted):
        adapted = Parametrized(adapted, name, reading)
    traced = TracedEnvironment(adapted, name, reading, None if limit == NO_LIMIT else limit, repeat or task_repeat)
    traced.spec = reading.spec or dataclasses.replace(traced.spec, task_repeat=task_repeat)
    refuse_running_statistics(env, traced.layout.example, name)
    return traced


def _take_limit(arguments: dict[str, Any]) -> int | None:
    limit = step_limit(arguments.pop(LIMIT, None))
    return NO_LIMIT if limit == -1 else limit


def _by_id(name: str, arguments: dict[str, Any], limit: int | None) -> Any:
    makers: dict[str, Any] = {"gymnax": make_gymnax, "pgx": make_pgx, "jaxmarl": make_jaxmarl, "brax": make_brax}
    makers |= {"playground": make_playground, "jumanji": functools.partial(make_jumanji, limit=limit)}
    return makers[name.partition("/")[0]](name, arguments)
