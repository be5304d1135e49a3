"""From the text of `--env`, or from an object of any of the libraries, to a traced environment."""

import dataclasses
import inspect
from typing import Any

import dm_env
import gymnasium

from ...configs.run import RunConfig
from ...runtime.closing import release
from ...runtime.errors import TroupeError
from ...runtime.lending import borrow, is_lent, lent_instance
from ..games.pure_games import JointGame, Solitaire, is_pure_game
from ..host.repeats import REPEAT
from ..specs.reading import Reading
from ..specs.spec import EnvironmentSpec
from ..suites.registry import step_limit
from ..suites.sources import EnvironmentSource
from .libraries import is_library_function, is_pure_id, library_of, not_on_host
from .parameters import Parametrized, takes_params
from .suites.brax_suite import BraxEnvironment, make_brax
from .suites.craftax_suite import CraftaxEnvironment
from .suites.gymnax_suite import GymnaxEnvironment, make_gymnax
from .suites.jaxmarl_suite import adapt_jaxmarl, make_jaxmarl
from .suites.jumanji_suite import adapt_jumanji, make_jumanji
from .suites.navix_suite import NavixEnvironment
from .suites.pgx_suite import adapt_pgx, make_pgx
from .suites.playground_suite import PlaygroundEnvironment, make_playground
from .suites.wrappers import refuse_running_statistics
from .suites.xminigrid_suite import XMiniGridEnvironment
from .traced import TracedEnvironment

LIMIT = "max_episode_steps"
_ADAPTERS: dict[Any, Any] = {
    "gymnax": GymnaxEnvironment,
    "pgx": adapt_pgx,
    "jumanji": adapt_jumanji,
    "jaxmarl": adapt_jaxmarl,
    "brax": BraxEnvironment,
    "playground": PlaygroundEnvironment,
    "craftax": CraftaxEnvironment,
    "navix": NavixEnvironment,
    "xminigrid": XMiniGridEnvironment,
}


def open_pure(run: RunConfig, spec: EnvironmentSpec | None = None, needs_info: bool = True) -> TracedEnvironment | None:
    """The run's environment if it is written in JAX, read as `spec` says. A user's function is called to find out."""
    if run.env is None:
        return None
    if run.env_workers:  # then the user's function may only be called in a worker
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
        limit = step_limit(arguments.pop(LIMIT, None))
        return adapt_pure(_by_id(source.name, arguments, limit), source.name, source.reading, limit, repeat)
    if is_lent(source.name) or lent_instance(source.name) is not None:
        env = borrow(source.name)
        return adapt_pure(env, source.name, source.reading) if library_of(env) else None
    factory = source.factory
    if factory is None or (inspect.isclass(factory) and issubclass(factory, gymnasium.Env | dm_env.Environment)):
        return None
    takes_limit = source.takes(LIMIT) and not is_library_function(factory)  # those take any keyword, but not this
    limit = None if takes_limit else step_limit(arguments.pop(LIMIT, None))
    # Its random numbers come from keys. A seed that varied would make it another environment in each place.
    try:
        env = dataclasses.replace(source, arguments=arguments, render=False).with_count(1).instantiate(seed=0)
    except (KeyError, NotImplementedError, TypeError, ValueError) as error:
        if not is_library_function(factory):  # an error in the user's own code is shown at their line
            raise
        raise TroupeError(f"env_args do not fit {source.name}: {error}") from None
    if library_of(env):
        return adapt_pure(env, source.name, source.reading, limit, repeat)
    release(env)
    return None


def adapt_pure(
    env: Any, name: str, reading: Reading, limit: int | None = None, repeat: int | None = None
) -> TracedEnvironment:
    """`limit` replaces the library's time limit, and -1 removes it. `repeat` replaces the task's own action repeat."""
    adapted, task_repeat = env, 1
    if adapter := _ADAPTERS.get(library_of(env)):
        adapted = adapter(env, limit, name)
        limit, task_repeat = adapted.time_limit, getattr(adapted, "action_repeat", 1)
        if not repeat and reading.spec and (trained := reading.spec.task_repeat) != task_repeat:
            raise TroupeError(
                f"{name} has an action_repeat of {task_repeat}, but the run was trained with {trained}. To "
                f"evaluate it, add --env-args action_repeat={trained}. To train on, start a new run with --init-from."
            )
        if reading.planning and (hidden := getattr(adapted, "hidden", None)):
            raise TroupeError(
                f"{name} hides {hidden}, but a search plays on from the whole state, and would cheat. Train an "
                "agent that does not plan, such as ppo."
            )
    if is_pure_game(adapted) or reading.planning:
        if reading.randomize or takes_params(adapted):
            raise TroupeError(f"{name}: neither a game for several agents nor planning can have parameters to draw.")
        adapted = JointGame(adapted if is_pure_game(adapted) else Solitaire(adapted), name, reading)
    elif reading.randomize or takes_params(adapted):
        adapted = Parametrized(adapted, name, reading)
    traced = TracedEnvironment(adapted, name, reading, limit if limit and limit > 0 else None, repeat or task_repeat)
    traced.spec = reading.spec or dataclasses.replace(traced.spec, task_repeat=task_repeat)
    refuse_running_statistics(env, traced.own_state, name)
    return traced


def _by_id(name: str, arguments: dict[str, Any], limit: int | None) -> Any:
    suite, _, task = name.partition("/")
    if suite == "jumanji":
        return make_jumanji(task, arguments, name, limit)
    makers = {"gymnax": make_gymnax, "pgx": make_pgx, "brax": make_brax, "playground": make_playground}
    return (makers | {"jaxmarl": make_jaxmarl})[suite](task, arguments, name)
