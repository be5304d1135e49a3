"""Put a run together from its config and last checkpoint, and carry it out."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

from ...actors.evaluator import Evaluator
from ...agents import Parts
from ...agents.addons.extra_experience import HINDSIGHT
from ...agents.building.build import plan_run
from ...configs.layers import preset_for
from ...configs.numbers import describe_numbers
from ...configs.run import RunConfig
from ...environments import EnvironmentSpec
from ...environments.games.teams import describe_teams
from ...environments.host.batched import BatchedEnvironment
from ...environments.opening import may_be_a_simulator, open_environment, probe_spec
from ...environments.pure.opening import open_pure
from ...environments.pure.pool import PurePool
from ...environments.pure.traced import TracedEnvironment
from ...learners.peers import ALONE
from ...replay import Table
from ...replay.device.table import DeviceTable
from ...runtime.errors import RoleLostError, TroupeError, warn
from ...runtime.interrupts import Interrupts
from ...runtime.seeds import Stream
from ...runtime.stopwatch import Work
from ...runtime.xla.compilation_cache import caching_compilations
from ...runtime.xla.process import prepare_jax
from ...runtime.xla.threads import leave_cores, use_one_thread
from ..distributed.server_restarter import ServerRestarter
from ..distributed.services import Services
from ..loops.compiled.cohort import Cohort
from ..loops.compiled.design import compiled_table, needs_the_host
from ..loops.compiled.loop import Compiled, check_population_fits
from ..loops.distributed import Distributed
from ..loops.host_rounds import table_on_devices
from ..loops.loop import Loop
from ..loops.offline import Offline
from ..loops.single_process import SingleProcess, episodes_in
from ..storage.checkpoints import Checkpoint, newest_checkpoint, set_aside_newer
from ..storage.logs import check_loggers, read_rows
from ..storage.run_folder import CHECKPOINTS, Result, RunFolder
from ..warm_start.fixed_teams import take_fixed_teams
from ..warm_start.starting import start_warm
from .callbacks import ASKED, LiveRun
from .changing import Changes, check_change
from .expected_metric import ExpectedMetric
from .invocation import Invocation
from .observers import Observers
from .progress import Progress
from .scoreboard import Scoreboard
from .trainer import Training
from .turns import Turns

_STEPS_KEPT = 32  # the members of a population take turns, each with a config of its own


def carry_out(
    folder: RunFolder, run: RunConfig, config: Any, interrupts: Interrupts, invocation: Invocation
) -> Turns[Result]:
    """Whenever a callback changes the agent's numbers, the run is put together again."""
    is_one_device = run.devices == run.learners == 1
    if invocation.owns_process and invocation.starts_actors and run.actors and is_one_device and not run.ray_address:
        leave_cores(run.actors)
    invocation = dataclasses.replace(invocation, cohort=invocation.cohort or Cohort())
    with folder.followed(), Observers(folder, run, invocation.quiet) as observers:
        while True:
            with contextlib.ExitStack() as closing:
                services = Services(folder, run, config, invocation, closing)
                prepare_jax(run.devices, run.deterministic)
                closing.enter_context(caching_compilations())
                assembly = _Assembly(folder, run, config, interrupts, invocation, services, observers, closing)
                if result := (yield from assembly.carry_out()):
                    return result
            config, invocation = assembly.config, dataclasses.replace(invocation, given=())
            del assembly  # with its replay


class _Assembly:
    """Making one makes the parts, and restores them. `closing` ends what they start."""

    def __init__(
        self,
        folder: RunFolder,
        run: RunConfig,
        config: Any,
        interrupts: Interrupts,
        invocation: Invocation,
        services: Services,
        observers: Observers,
        closing: contextlib.ExitStack,
    ) -> None:
        self._folder, self._interrupts, self._invocation, self._closing = folder, interrupts, invocation, closing
        self._services, self._observers = services, observers
        self._checkpoint = checkpoint = newest_checkpoint(folder.checkpoints)
        if checkpoint and run.replay is None and checkpoint.replay_back_end() not in (None, "memory"):
            run = dataclasses.replace(run, replay="reverb")
        self._run, self._callbacks = run, observers.callbacks
        self._saved = checkpoint.read("training") if checkpoint else None
        if self._saved:
            self._callbacks.restore(self._saved["callbacks"])
        self._changes = self._find_changes(config)
        self.config = config = self._changes.config
        assert invocation.cohort
        self._cohort = invocation.cohort
        self._cohort.vary([name for each in self._changes.all if each.by == "callback" for name in each.after])
        self._pure = self._build(config)
        plan = self._parts.plan

        self._host = services.start_host(run)  # its server loads while the step is traced
        self._starting_seconds = 0.0
        with self._starting("compiling"):
            if plan.is_compiled:  # the step holds no seed
                key = (dataclasses.replace(run, seed=0), config, plan.spec.to_json())
                plan.step = self._cohort.once("step", repr(key), lambda: plan.step, _STEPS_KEPT)
            _ = plan.step
            if checkpoint and (change := self._changes.new) and change.by == "resume":  # the others are checked ahead
                check_change(plan, change.before)
        self._restarter: ServerRestarter | None = None
        self._table = closing.enter_context(self._open_table(checkpoint))
        self._learner = self._parts.learner(self._table, shared=run.actor_processes > 0)
        if self._saved:
            self._learner.load_state(self._saved["learner"])
        self._warm_start = start_warm(self._learner, plan, folder) if run.init_from and not checkpoint else None
        if not checkpoint:
            take_fixed_teams(self._learner, plan)
        self._board = Scoreboard(run, self._learner, checkpoint)

    def carry_out(self) -> Turns[Result | None]:
        """None if it has stopped for a change."""
        board, pause_at = self._board, self._invocation.pause_at
        if board.is_over():
            own = self._changes.new_in_the_run  # other actors, say, are harmless in a command that is repeated
            change = own if own and not own.after.keys().isdisjoint({"randomize", "randomize_per"}) else None
            if (change := change or self._changes.new) and change.by == "resume":
                raise TroupeError(
                    f"this run has finished, at step {board.steps:,}, so {describe_numbers(change.after)} would do "
                    "nothing. Raise --steps too."
                )
        elif not board.has_paused(pause_at):
            yield from self._train()
        if board.counters.finished:
            self._folder.write_summary(board.result(self._folder))
        return board.result(self._folder) if board.counters.finished or board.has_paused(pause_at) else None

    def _find_changes(self, config: Any) -> Changes:
        invocation, saved = self._invocation, self._saved
        steps = (saved["learner"]["counts"][0] if self._run.dataset else saved["counters"]["env_steps"]) if saved else 0
        changes = Changes(
            self._folder, self._run, config, int(steps), "sweep" if invocation.is_in_a_sweep else "resume"
        )
        if saved:
            changes.grant(saved["callbacks"].get(ASKED, {}), invocation.given)
        return changes

    def _build(self, config: Any) -> TracedEnvironment | None:
        """Find the spec, make the agent's parts, and choose a kind of loop. Return the environment if it is in JAX."""
        run, checkpoint, invocation = self._run, self._checkpoint, self._invocation
        stored = EnvironmentSpec.from_json(checkpoint.read("policy")["spec"]) if checkpoint else None
        opens_others = run.actors or run.eval_episodes or run.hindsight or run.demonstrations
        needs_only_one = not (run.dataset or opens_others) and config.num_envs == 1
        opens_first = needs_only_one or (not (run.dataset or run.actors) and may_be_a_simulator(run))
        self._first_environment = first = self._open_first_environment(config.num_envs, stored) if opens_first else None
        if first and first.is_simulator and run.eval_env_args:
            raise TroupeError(f"{run.env} is a simulator, and is evaluated in its one instance. Drop eval_env_args.")
        self._may_open_others = not needs_only_one
        key = (self._cohort.key_of(run, config), stored and stored.to_json())
        pure = self._cohort.once("environment", key, lambda: self._open_pure(stored))
        source = pure or first
        self._parts = Parts(
            plan := plan_run(
                run, config, source.spec if source else None, stored, self._services.learner_group or ALONE
            )
        )
        if first and first.is_simulator and run.demonstrations:  # checking them has played in it
            first.restart()
        if run.hindsight:  # now, and not in each actor
            plan.goals()
        if run.eval_env_args and run.evaluates:  # now, and not at the first evaluation
            try:
                probe_spec(run.for_evaluation(), plan.spec)
            except TroupeError as error:
                raise TroupeError(f"with eval_env_args, {error}") from None

        if invocation.owns_process and run.devices == 1 and plan.has_small_updates:
            use_one_thread()
        self._obstacle = needs_the_host(plan) if pure or run.dataset else None
        if pure and checkpoint and checkpoint.has_items_in(HINDSIGHT):
            self._obstacle = self._obstacle or "the hindsight table that the host loop has saved"
        plan.is_compiled = bool(pure or run.dataset) and not self._obstacle
        if plan.policy_lag:
            _check_lag(run, plan.is_compiled)
        if not plan.is_compiled:
            plan.tables.check_fits(run.uses_reverb)
        return pure

    def _open_first_environment(self, count: int, spec: EnvironmentSpec | None) -> BatchedEnvironment:
        """There may be only one robot or simulator, so the spec comes from the instance that will be trained on."""
        seed = (self._saved["loop"] or {}).get("seeded_at", self._saved["counters"]["env_steps"]) if self._saved else 0
        return self._closed_later(self._open_environment(count, seed, spec))

    def _train(self) -> Turns[None]:
        run, folder, board = self._run, self._folder, self._board
        invocation, observers = self._invocation, self._observers
        check_loggers(run.loggers)
        if self._checkpoint:
            set_aside_newer(folder.handle / CHECKPOINTS, self._checkpoint)
        devices = self._learner.compiled.devices.describe()
        keep_until = board.counters.logged_at if self._checkpoint else -1
        logs = observers.logs(devices, keep_until, will_pause=invocation.pause_at < run.steps)
        loop = self._start_loop()
        self._changes.record()
        display = observers.display(board.steps, self._announce)
        if self._checkpoint and (change := self._changes.new):
            display.say(f"From step {change.steps:,}: {describe_numbers(change.after)}")
        can_restart = invocation.starts_actors and not run.has_learner_processes and not run.server_address
        self._callbacks.attach(LiveRun(folder, self._parts, self._learner, loop.call_environments, can_restart))
        parts = (self._parts.plan, self._learner, self._table, loop, board)
        expected = ExpectedMetric(invocation.metric, run, read_rows(folder.metrics_file)) if invocation.metric else None
        watching = (logs, display, self._interrupts, self._callbacks, self._make_evaluator())
        training = Training(*parts, folder, *watching, invocation.pause_at, expected, invocation.is_in_a_sweep)
        try:
            yield from training.drive(self._starting_seconds)
        except TroupeError as error:
            self._explain(error)
            raise

    def _open_table(self, checkpoint: Checkpoint | None) -> Table:
        parts, is_distributed = self._parts, self._run.actor_processes > 0
        if parts.plan.is_compiled:
            table: Table = (on_devices := compiled_table(parts.plan, self._pure))
            check_population_fits(parts.plan, on_devices, self._cohort.size)
        elif self._host:
            table = served = parts.table_on(self._host, rate_limited=is_distributed)
            self._restarter = ServerRestarter(
                self._host, served, self._run, self._folder.handle / CHECKPOINTS, parts.fill
            )
        else:
            online = not parts.plan.data and table_on_devices(parts.plan, checkpoint, self._may_open_others)
            table = online or parts.table()
        is_too_old = is_distributed and table.pace.consumes  # by the time actors are up
        is_cut_anew = parts.plan.data and "discount" in self._changes.names()
        if checkpoint and not (is_too_old or is_cut_anew):
            checkpoint.path = self._folder.check() / CHECKPOINTS / checkpoint.path.name  # compiling has taken a while
            checkpoint.restore_replay(table, self._folder.manifest().get("id"))
            if "samples_per_insert" in self._changes.names(table.env_steps):  # it holds only for new items
                table.sampled = table.pace.samples_settled(table.inserted)
        return parts.fill(table)

    def _start_loop(self) -> Loop:
        parts, learner, table, interrupts = self._parts, self._learner, self._table, self._interrupts
        steps = self._board.counters.env_steps
        saved = self._saved["loop"] if self._saved else None
        if parts.plan.is_compiled and isinstance(table, DeviceTable):
            shape = self._checkpoint.replay_shape() if self._checkpoint and self._changes.names() else None
            if shape and shape.inheriting() != table.store.shape.inheriting():  # a new ring lacks their first steps
                saved = None
            with self._starting("compiling"):
                compiled = Compiled(parts.plan, self._pure, learner, table, interrupts, self._cohort, steps, saved)
            self._closing.enter_context(contextlib.closing(compiled))
            for call in self._callbacks.calls:
                compiled.call_environments(call)
            return compiled
        if parts.plan.data:
            return Offline(learner, parts.plan.data.validation, interrupts)
        if self._restarter and self._run.actors:
            loop = Distributed(
                parts, learner, self._restarter, self._services, interrupts, steps, self._callbacks.calls
            )
            return self._closing.enter_context(loop)
        saved = episodes_in(saved)

        def environment(seed: int, index: int) -> BatchedEnvironment:
            if self._first_environment:
                return self._first_environment
            opened = self._open_environment(parts.config.num_envs, seed, parts.spec, index)
            return opened if self._run.actor_threads else self._closed_later(opened)

        with self._starting("environment"):
            closing, restarter = self._closing, self._restarter
            return SingleProcess(parts, learner, table, environment, interrupts, closing, steps, saved, restarter)

    @contextlib.contextmanager
    def _starting(self, work: Work) -> Iterator[None]:
        """This counts as training, although it comes before the first round."""
        began = time.monotonic()
        with self._parts.plan.stopwatch.timing(work):
            yield
        self._starting_seconds += time.monotonic() - began

    def _make_evaluator(self) -> Evaluator:
        plan, cohort = self._parts.plan, self._cohort
        make = functools.partial(plan.evaluator, max(self._run.eval_episodes, 1))
        if not self._pure:
            return make()
        policy = plan.evaluation_text() if cohort.numbers_of(plan.config) else None
        return cohort.once("evaluator", (cohort.key_of(self._run, plan.config), plan.spec.to_json(), policy), make)

    def _open_pure(self, stored: EnvironmentSpec | None) -> TracedEnvironment | None:
        if self._first_environment:  # asking again would make a second one
            pool = self._first_environment.pool
            return pool.env if isinstance(pool, PurePool) else None
        return None if self._run.dataset or self._run.actors else open_pure(self._run, stored)

    def _open_environment(
        self, count: int, seed: int, spec: EnvironmentSpec | None, actor: int = 0
    ) -> BatchedEnvironment:
        seeds = (self._run.seed, seed, Stream.ENVIRONMENT, *([actor] if actor else []))
        return open_environment(self._run, count, seeds, spec, calls=self._callbacks.calls)

    def _closed_later(self, environment: BatchedEnvironment) -> BatchedEnvironment:
        return self._closing.enter_context(contextlib.closing(environment))

    def _announce(self, display: Progress) -> None:
        run = self._run
        verb = f"Resuming at step {self._board.steps:,}:" if self._checkpoint else "Training"
        display.say(f"{verb} {run.agent} on {run.dataset or run.env}, in {self._folder.path}")
        display.say(f"The learner runs on {self._learner.compiled.devices.describe()}")
        if not self._checkpoint and (preset := preset_for(run.agent, run.env, run.preset).file):
            display.say(f"Defaults are from {preset}" + (", which is not measured" if run.preset != "cpu" else ""))
        if (game := self._parts.spec.game) and len(game.agents) > 1:
            display.say(f"Teams: {describe_teams(game.teams)}")
        if self._pure and not self._obstacle:
            display.say("Compiling the environment, replay and the learner into one program")
        elif self._pure:
            warn(f"{run.env} is written in JAX, but {self._obstacle} needs the host loop, which is slower.")
        if self._warm_start:
            display.say(self._warm_start)
        if run.actor_threads or (isinstance(self._table, DeviceTable) and not self._parts.plan.is_compiled):
            place = "on the learner's device" if isinstance(self._table, DeviceTable) else "in the host's memory"
            display.say(f"Replay is {place}" + (f". Actor threads: {run.actors}" if run.actors else ""))
        elif run.actors and self._invocation.starts_actors:
            display.say("Starting the actors")
        elif run.actors:
            display.say(f"Waiting for `troupe actor --replay {run.replay}`")

    def _explain(self, error: TroupeError) -> None:
        """A server's death says more than the call that failed on it."""
        with contextlib.suppress(RoleLostError):
            for shard, how in self._host.losses().items() if self._host else ():
                if self._host and how not in str(error):
                    error.args = (f"{self._host.servers.name(shard)} {how}. So the run ended: {error}",)


def _check_lag(run: RunConfig, is_compiled: bool) -> None:
    if is_compiled:
        raise TroupeError(f"policy_lag lets the host act beside the learner, but {run.env} is compiled. Leave it out.")
    if run.actor_processes:
        raise TroupeError("policy_lag needs actors in the learner's process. Add --replay memory, or leave it out.")
    if not run.overlap:
        raise TroupeError("policy_lag overlaps acting and learning, which --no-overlap forbids. Leave one out.")
