"""The actor: it selects actions, observes what follows, and fills a table. It owns no environment."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import dm_env
import jax
import numpy as np

from ..environments.host.step_reader import StepReader
from ..environments.host.vector_pool import unknown_next_observations
from ..environments.specs.spaces import Nest
from ..learners.snapshots import Snapshot
from ..replay.items import Trajectory, with_info
from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.errors import TroupeError
from ..runtime.files import PathLike
from .compiled_policy import CompiledPolicy
from .continuity import Continuity
from .rollouts import Environments
from .scanned_rollouts import ScannedRollouts
from .stand_ins import StandIns
from .stepped import play_steps
from .variables import VariableClient
from .writer import StepWriter

_LAST = np.array(dm_env.StepType.LAST, np.int8)


class _Decided(NamedTuple):
    observation: Nest
    action: Nest
    extras: Any
    state: Any


class Actor:
    """From `Parts.actor`. Call `select_action` and `observe` in turn, for one environment or for a batch.

    `variables` is its `VariableClient`, and `env_steps` counts the steps that it has observed.
    """

    def __init__(
        self,
        policy: CompiledPolicy,
        variables: VariableClient,
        writer: StepWriter,
        reader: StepReader,
        total_steps: int,
        automatic: bool,
    ) -> None:
        self.variables, self.env_steps = variables, 0
        self._policy, self._writer, self._reader = policy, writer, reader
        self._total_steps, self._is_automatic = total_steps, automatic
        self._first, self._version = np.ones(reader.count, bool), np.zeros(reader.count, np.int32)
        self._using: Snapshot | None = None
        self._decided: _Decided | None = None
        self._continuity = Continuity(reader.spec, reader.count, reader.is_batched)
        self.stand_ins = StandIns()

    def select_action(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """An action that explores, in the environment's own form. `observation` may be a dm_env `TimeStep`.

        `info` is the environment's, and is needed here and in `observe` if it holds an `action_mask`.
        """
        self._refuse_if_decided()
        seen = self._reader.observation(observation, info)
        if (restarted := self._continuity.check(seen, self._first)).any():
            self._end_episodes(restarted)
        return self._reader.action(self.act(seen))

    def observe(
        self,
        observation: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Take what the environment's `step` returned: gymnasium's values, or one dm_env `TimeStep`.

        Where an episode ends, give its last observation, and reset afterwards. For a gymnasium vector environment,
        which must reset in the same step, pass `info`: the last observations are taken from it. It is also needed
        for a mask that it holds, and for keys named to `build` as `info`.
        """
        acted_on = self._take_decision(keep=True).observation
        result = self._reader.step(observation, reward, terminated, truncated, info)
        named = self._reader.named_info(info, result.last())
        self._continuity.note(acted_on, result)
        self.record(result, named)

    def end_episodes(self) -> None:
        """Give up the unfinished episodes, as at a time limit, and any action whose result was not observed."""
        self._decided = None
        self._end_episodes(np.ones(self._reader.count, bool))

    def act(self, observation: Nest, run_steps: int | None = None) -> Nest:
        """`select_action` without conversions or checks: a batch in the agent's form, in and out.

        Exploration follows `run_steps`, the steps of all actors, which by default the table counts.
        """
        self._refuse_if_decided()
        if self._is_automatic:
            self.variables.update_if_due()
        self._use_latest()
        steps, state = self._writer.run_steps if run_steps is None else run_steps, self._policy.state
        action, extras = self._policy(observation, steps, min(steps / self._total_steps, 1.0))
        self._decided = _Decided(observation, action, extras, state)
        return action

    def record(self, result: dm_env.TimeStep, info: dict[str, np.ndarray] | None = None) -> None:
        """`observe` in the same way: a `TimeStep` of batched arrays, with each episode's true next observation.

        `info` has a float32 array for each key that was named to `build`.
        """
        self._store(self.finish_step(result, info))

    def finish_step(self, result: dm_env.TimeStep, info: dict[str, np.ndarray] | None) -> Trajectory:
        # `record`, for a caller that stores the step itself.
        observation, action, extras, state = self._take_decision()
        step_type, reward, discount, following = result
        first, last, extras = self._first, step_type == _LAST, with_info(extras, info) if info else extras
        self._policy.start_episodes(last)
        self._first = last
        self.env_steps += len(last)
        return Trajectory(observation, action, reward, discount, first, last, following, extras, state, self._version)

    def place(self, observation: Nest) -> Nest:
        # For `act`, and for whoever wants the observation on the accelerator afterwards.
        self._use_latest()
        return self._policy.place(observation)

    def roll_out(
        self, environments: Environments, steps: int, run_steps: int, should_stop: Callable[[], object] = lambda: False
    ) -> int:
        # For Troupe's own loops: step every environment `steps` times, or until `should_stop`, and return how often.
        # All actors have taken `run_steps` before. The items are made, and wait for `flush`.
        policy, taken = self._policy, 0
        if isinstance(environments, ScannedRollouts):
            with policy.stopwatch.timing("program"):
                self._use_latest()
                clock = (int(self._version[0]), steps, run_steps, self._total_steps)
                self._writer.extend(environments.play(policy, self._writer.blank_step, *clock))
            self.env_steps += steps * environments.count
            should_stop()
            return steps

        def act(observation: Nest) -> Nest:
            return self.act(observation, run_steps + taken * environments.count)

        self._writer.follow(environments.calls, environments.closing)
        with policy.stopwatch.timing("acting"):
            for *_, result in itertools.islice(play_steps(environments, act, policy.stopwatch), steps):
                step = self.finish_step(result, environments.info)
                if (unknown := unknown_next_observations(environments.pool)) is not None:
                    step = self.stand_ins.fill(step, unknown)
                    self._writer.end_episodes(unknown)
                self._store(step)
                taken += 1
                if should_stop():
                    break
        self.make_items()
        return taken

    @property
    def is_between_episodes(self) -> bool:
        # In all of its environments.
        return bool(self._first.all())

    def steps_until(self, items: int) -> int:
        """The steps after which each environment will have given this many more items."""
        return self._writer.steps_until(items)

    def make_items(self) -> None:
        """Do the part of `flush` that does not touch the table, while a learner on another thread is using it."""
        with self._policy.stopwatch.timing("replay"):
            self._writer.make_items()

    def flush(self) -> None:
        """Insert the items that are complete. An automatic actor does this by itself."""
        with self._policy.stopwatch.timing("replay"):
            self._writer.flush()

    def save(self, folder: PathLike) -> None:
        """Write its recurrent and random state, and the steps that are not yet in the table."""
        with writing(folder, "actor") as partial:
            write_tree(partial, "actor", self.state())

    def restore(self, folder: PathLike) -> None:
        """Go on from what `save` wrote. An episode goes on if it is given the observation at which it stopped."""
        self.load_state(open_saved(folder, "actor").read("actor"))

    def state(self) -> dict[str, Any]:
        """What `save` writes, as dicts and lists of arrays, for a checkpoint of your own."""
        snapshot = self.variables.snapshot
        return {
            "writer": self._writer.state(),
            "policy_state": jax.tree.leaves(self._decided.state if self._decided else self._policy.state),
            "policy_calls": self._policy.calls - bool(self._decided),
            "first": self._first,
            "env_steps": self.env_steps,
            "snapshot": snapshot and {"version": snapshot.version, "vectors": jax.device_get(snapshot.vectors)},
            **self._continuity.state(),
            **self.stand_ins.state(),
        }

    def load_state(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        leaves, structure = jax.tree.flatten(self._policy.state)
        if [each.shape for each in [saved["first"], *saved["policy_state"]]] != [
            each.shape for each in [self._first, *leaves]
        ]:
            raise TroupeError("the saved actor had another number of environments, or another recurrent state.")
        if saved["snapshot"]:
            self.variables.hold(Snapshot(**saved["snapshot"]))
        self._writer.restore(saved["writer"])
        self._policy.state = jax.tree.unflatten(structure, saved["policy_state"])
        self._policy.calls, self._first, self.env_steps = saved["policy_calls"], saved["first"], saved["env_steps"]
        self._continuity.restore(saved)
        self.stand_ins.restore(saved, self._writer.blank_step)
        self._decided = None

    def _store(self, step: Trajectory) -> None:
        self._writer.append(step)
        if self._is_automatic and self.steps_until(1) <= 0 and not self._continuity.is_in_doubt:
            self.flush()

    def _use_latest(self) -> None:
        if self._using is not None and self.variables.snapshot is self._using:
            return
        snapshot = self.variables.held()
        self._policy.use_vectors(snapshot.vectors, self.variables.unflatten)
        self._using, self._version = snapshot, np.full(self._reader.count, snapshot.version, np.int32)
        if table := self._writer.table:
            for name in snapshot.max_priorities.keys() & table.by_name.keys():
                table[name].max_priority = snapshot.max_priorities[name]

    def _end_episodes(self, rows: np.ndarray) -> None:
        self._writer.end_episodes(rows)
        self._policy.start_episodes(rows)
        self._first = self._first | rows

    def _take_decision(self, keep: bool = False) -> _Decided:
        if (decided := self._decided) is None:
            raise TroupeError(
                "the actor has no action whose result it could observe. Call select_action, step the environment, "
                "and then observe once. An episode's first observation goes to select_action alone."
            )
        self._decided = decided if keep else None
        return decided

    def _refuse_if_decided(self) -> None:
        if self._decided is not None:
            raise TroupeError(
                "the actor has not observed the result of its last action. Call observe after each step, or "
                "end_episodes if that action was never taken. To act without learning, use parts.policy(learner)."
            )
