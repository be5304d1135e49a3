"""`train` and `resume` take a run's folder, open the run, and advance it to its end."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...configs.catalog import name_or_auto
from ...configs.layers import Layer, file_layers
from ...configs.run import RunConfig
from ...runtime.errors import TroupeError, warn
from ...runtime.files import PathLike
from ...runtime.interrupts import Interrupts
from ...runtime.notebooks import in_a_notebook, say
from ...runtime.references import refuse_while_importing
from ...runtime.user_instances import is_instance, using_instance
from ...runtime.users_code import showing_users_frames
from ...runtime.xla.process import collecting_rarely
from ..storage.data_records import record_data, with_data_found
from ..storage.logs import read_rows
from ..storage.run_folder import Result, RunFolder, saved_in, unused_path
from .choosing import with_auto_chosen
from .invocation import Invocation
from .settings import hyperparameters_named, settings_for_instance, settle_resumed, settle_run

if TYPE_CHECKING:
    from .observers import Observers
    from .run import Run


@showing_users_frames
def train(
    agent: str | Callable[..., Any],
    env: Any = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train an agent, and return the run's summary.

    `agent` is a name, a factory, or `"auto"`, which chooses one from the environment's spaces and `steps`.
    `settings` are the fields that `troupe train AGENT --help` lists, with underscores. Those that take a
    `MODULE:NAME` take the function itself too. They override the YAML file `config`, which overrides the preset.
    `env` is an id, a factory, or one instance, which is then the only environment, is not evaluated on, and stays open.
    That instance, or what a factory with an argument `num_envs` returns, may be a gymnasium `VectorEnv`, or a
    simulator in the manner of Isaac Lab, which is evaluated on too.
    """
    with using_instance(env) as name:
        given = settings if env is None else {"env": name, **settings}
        defaults = {} if name is env else settings_for_instance(env, "dataset" in settings)
        layers = [*file_layers(config), Layer(defaults | given)]
        return _with_verdict(
            start(name_or_auto(agent), layers, out, Invocation(quiet, plays_at_random=not quiet)), quiet
        )


@showing_users_frames
def resume(folder: PathLike, *, quiet: bool = False, **settings: Any) -> Result:
    """Go on from a run's last checkpoint. `settings` may change how it runs, such as `steps` or `actors`.

    They may also change the agent's numbers that set no shape, such as `learning_rate` or one in `loss_settings`.
    `dataset` and `demonstrations` may name a new place of the same data.
    A run that was given an environment instance needs one again, as `env`.
    """
    instance = settings.pop("env") if is_instance(settings.get("env")) else None
    with using_instance(instance) as name:
        if name and (stored := RunFolder(folder).read_config().values.get("env")) != name:
            raise TroupeError(f"this run's environment is {stored}, and cannot change to an {name}.")
        return _with_verdict(restart(folder, Layer(settings), Invocation(quiet, plays_at_random=not quiet)), quiet)


def _with_verdict(result: Result, quiet: bool) -> Result:
    if result.verdict and not quiet:
        say(result.verdict)
    return result


def start(agent: str, layers: Sequence[Layer], out: PathLike | None, invocation: Invocation) -> Result:
    with launched(agent, layers, out, invocation) as launch:
        result = launch.advance()
    assert result
    return result


def restart(path: PathLike, changes: Layer, invocation: Invocation) -> Result:
    with relaunched(path, changes, invocation) as launch:
        result = launch.advance()
    assert result
    return result


class Launch(contextlib.ExitStack):
    """Keeps a run's folder, logs and callbacks open while this process trains it.

    A callback that changes a hyperparameter makes the `Run` save and stop. The launch then opens a new one from that
    checkpoint, as a resume would, so a change works in every loop.
    """

    def __init__(
        self, folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation
    ) -> None:
        super().__init__()
        self._folder, self._settings, self._config = folder, run, config
        self._interrupts, self._invocation = interrupts, invocation
        self._observers: Observers | None = None
        self._open_run = contextlib.ExitStack()
        self.run: Run | None = None

    def advance(self, until: float = math.inf, one_round: bool = False) -> Result | None:
        """Trains to the run's end, or pauses after the evaluation at `until` steps, and returns the result.

        With `one_round`, it only opens the run or makes one round, and returns None if there is more to do.
        """
        settings, invocation = self._settings, self._invocation
        if settings.has_learner_processes and invocation.starts_actors and not invocation.rank:
            from ..distributed.learner_supervisor import supervise_learners

            return supervise_learners(self._folder, settings, self._config, self._interrupts, invocation)
        while True:
            run = self.run = self.run or self._open()
            result = run.advance(until, one_round)
            if result or run.has_stopped_for_a_change:
                self._config, self.run = run.plan.config, None
                self._invocation = dataclasses.replace(invocation, given=())
                del run  # so that its replay is freed before the next run's is made
                self._open_run.close()
            if result or one_round:
                return result

    def _open(self) -> "Run":
        # These load JAX, for which a mistake in the settings need not wait.
        from .observers import Observers
        from .opening import Resources
        from .run import Run

        folder, run, invocation = self._folder, self._settings, self._invocation
        if self._observers is None:
            self.enter_context(folder.followed())
            self._observers = self.enter_context(Observers(folder, run, invocation))
            self.push(self._open_run)
        resources = Resources(folder, run, self._config, self._interrupts, invocation, self._observers, self._open_run)
        return Run(resources.plan, folder, resources, self._observers, invocation)


@contextlib.contextmanager
def launched(agent: str, layers: Sequence[Layer], out: PathLike | None, invocation: Invocation) -> Iterator[Launch]:
    """Creates a new run's folder. If the run fails before it has logged or saved anything, the folder is removed."""
    refuse_while_importing()
    run, config = settle_run(*with_auto_chosen(agent, layers, invocation.quiet))
    folder = RunFolder(unused_path("runs", run) if out is None else out)
    if in_a_notebook():  # where running a cell again is the way to work
        folder.move_aside_if_used()
    was_there = out is not None and folder.path.exists()

    def on_failure(error: Exception) -> None:
        has_begun = bool(saved_in(folder.checkpoints)) or any(read_rows(folder.metrics_file))
        has_begun |= any(folder.path.glob("*.npz"))  # the batch of an update that has failed
        if invocation.counts_as_failed(error, has_begun):
            folder.write_failure(error)
        elif not has_begun:
            folder.discard(keep_folder=was_there)

    with invocation.taking_signals() as interrupts, folder.created(run, config), _calling(on_failure):
        record_data(folder, run)
        with collecting_rarely(), Launch(folder, run, config, interrupts, invocation) as launch:
            yield launch


@contextlib.contextmanager
def relaunched(path: PathLike, changes: Layer, invocation: Invocation) -> Iterator[Launch]:
    """Takes the folder of an earlier run. A resume that is refused before it begins leaves the run as it was."""
    refuse_while_importing()
    folder = RunFolder(path)
    run, config = settle_resumed(folder, changes)
    invocation = dataclasses.replace(invocation, given=tuple(hyperparameters_named(changes, type(config), run.agent)))
    with invocation.taking_signals() as interrupts, folder.locked():
        run, starts = with_data_found(folder, run), folder.count_starts()
        if not saved_in(folder.checkpoints):
            _check_start_from_nothing(folder)

        def on_failure(error: Exception) -> None:
            if invocation.counts_as_failed(error, folder.count_starts() > starts) and not folder.summary_file.exists():
                folder.write_failure(error)

        with _calling(on_failure):
            record_data(folder, run)
            with collecting_rarely(), Launch(folder, run, config, interrupts, invocation) as launch:
                yield launch


@contextlib.contextmanager
def _calling(on_failure: Callable[[Exception], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError, TroupeError):  # the disk or the folder is gone, and `error` says so
            on_failure(error)
        raise


def _check_start_from_nothing(folder: RunFolder) -> None:
    if folder.summary_file.exists():
        raise TroupeError(
            f"{folder.path} has finished, but its checkpoints are gone, so it cannot go on. Put them back, "
            f"or train it anew with `troupe train --config {folder.config_file}`."
        )
    rows = sum(1 for _ in read_rows(folder.metrics_file))
    dropped = f", and its {rows} {'rows of metrics are' if rows > 1 else 'row of metrics is'} dropped" if rows else ""
    warn(f"{folder.path} has no checkpoint, so it starts again from step 0{dropped}.")
