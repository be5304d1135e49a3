"""The actor selects actions, observes what follows, and fills a table. It owns no environment."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import dm_env
import jax
import numpy as np

from ..environments.episodes.endings import EndingCheck
from ..environments.host.batched import BatchedEnvironment
from ..environments.host.step_reader import StepReader
from ..environments.specs.spaces import Nest
from ..learners.snapshots import Snapshot
from ..replay.items import Trajectory, with_info
from ..runtime.archives import open_saved, write_tree, writing
from ..runtime.errors import TroupeError
from ..runtime.files import PathLike
from .compiled_policy import CompiledPolicy
from .rollouts import Environments, ScannedRollouts
from .stand_ins import StandIns
from .variables import VariableClient
from .writer import Rollout, StepWriter

_LAST = np.array(dm_env.StepType.LAST, np.int8)


class _Pending(NamedTuple):
    """An action whose result has not been observed yet."""

    observation: Nest
    action: Nest
    extras: Any
    state: Any


class Actor:
    """Acts in one environment or a batch. `Parts.actor` makes it. Call `select_action` and `observe` in turn.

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
        self._snapshot: Snapshot | None = None  # whose parameters the policy has
        self._pending: _Pending | None = None
        self._observed: Nest = None  # by the latest `observe`
        self._placed: tuple[Nest, Nest] = (None, None)  # the latest observation on the host, and on the accelerator
        self._endings, self._stand_ins = EndingCheck(reader.spec), StandIns()
        self._ended, self._moved = np.zeros((2, reader.count), bool)  # at the latest step, for `_endings`
        self._was_restored = self._awaits_reset = False

    def select_action(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Returns an action that explores, in the environment's own form. `observation` may be a dm_env `TimeStep`.

        `info` is the environment's, and is needed here and in `observe` if it holds an `action_mask`.
        """
        self._refuse_if_pending()
        seen = self._reader.observation(observation, info)
        if self._observed is not None:
            self._check_follows_observed(seen)
        return self._reader.action(self.act(seen))

    def observe(
        self,
        observation: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Takes what the environment's `step` returned: gymnasium's values, or one dm_env `TimeStep`.

        Where an episode ends, give its last observation, and reset afterwards. For a gymnasium vector environment,
        which must reset in the same step, pass `info`: the last observations are taken from it. It is also needed
        for a mask that it holds, and for keys named to `build` as `info`.
        """
        acted_on = self._pending_action().observation
        result = self._reader.step(observation, reward, terminated, truncated, info)
        named = self._reader.named_info(info, result.last())
        self._observed, self._was_restored = result.observation, False
        if not self._endings.is_settled and (ended := result.last()).any():
            self._ended, self._moved = ended, self._endings.moved(acted_on, result.observation)
            # A batch may have reset by itself, and a time limit would then bootstrap from the wrong observation.
            self._awaits_reset = self._reader.is_batched and bool(result.discount[ended & self._moved].any())
        self.record(result, named)

    def end_episodes(self) -> None:
        """Ends the unfinished episodes as at a time limit, and drops any action whose result was not observed."""
        self._pending = None
        self._end_episodes(np.ones(self._reader.count, bool))

    def act(self, observation: Nest, run_steps: int | None = None) -> Nest:
        """Does `select_action` without conversions or checks. It takes and returns a batch in the agent's form.

        Exploration follows `run_steps`, the steps of all actors, which by default the table counts.
        """
        self._refuse_if_pending()
        if self._is_automatic:
            self.variables.update_if_due()
        self._use_latest_parameters()
        steps, state = self._writer.run_steps if run_steps is None else run_steps, self._policy.state
        action, extras = self._policy(observation, steps, min(steps / self._total_steps, 1.0))
        self._pending = _Pending(observation, action, extras, state)
        return action

    def record(self, result: dm_env.TimeStep, info: dict[str, np.ndarray] | None = None) -> None:
        """Does `observe` without conversions or checks. `result` is batched, with each true next observation.

        `info` has a float32 array for each key that was named to `build`.
        """
        self._writer.append(self._complete_step(result, info))
        if self._is_automatic and self.steps_until(1) <= 0 and not (self._awaits_reset or self._endings.doubts):
            self.flush()

    def collect(
        self,
        environment: BatchedEnvironment,
        is_done: Callable[[int], bool],
        run_steps: int,
        width: int,
        keeps_on_device: bool = False,
    ) -> Rollout:
        # Steps until `is_done(steps_taken)`, in a run that has taken `run_steps` in `width` environments in all.
        # With `keeps_on_device`, an observation that the policy needed on the accelerator stays there for replay.
        stopwatch, place = self._policy.stopwatch, self._place if keeps_on_device else lambda observation: observation
        steps, cut_before = list[Trajectory](), np.zeros(environment.count, bool)
        with stopwatch.timing("acting"):
            while not (steps and is_done(len(steps))):
                observation = environment.observation
                action = self.act(place(observation), run_steps + len(steps) * width)
                stopwatch.switch("environment")
                result = environment.step(action)
                stopwatch.switch("acting")
                step = self._complete_step(result, environment.info)
                if (unknown := environment.unknown_rows) is not None:
                    step = self._stand_ins.fill(step._replace(observation=observation), unknown)
                    step = step._replace(observation=place(step.observation))
                    if steps:  # The `unknown` episodes end one step earlier.
                        steps[-1] = steps[-1]._replace(last=steps[-1].last | unknown)
                    else:
                        cut_before = unknown
                steps.append(step)
            return Rollout.of(steps, place(environment.observation), cut_before)

    def roll_out(
        self, environments: Environments, steps: int, run_steps: int, should_stop: Callable[[], object] = lambda: False
    ) -> None:
        # Takes `steps` in every environment, or fewer if it `should_stop`. The items then wait for `flush`.
        if isinstance(environments, ScannedRollouts):
            with self._policy.stopwatch.timing("program"):
                self._use_latest_parameters()
                clock = (int(self._version[0]), steps, run_steps, self._total_steps)
                self._writer.extend(environments.play(self._policy, self._writer.blank_step, *clock))
            self.env_steps += steps * environments.count
            should_stop()
            return
        width = environments.count
        rollout = self.collect(environments, lambda taken: bool(should_stop()) or taken >= steps, run_steps, width)
        with self._policy.stopwatch.timing("replay"):
            self._writer.take([rollout], environments)

    @property
    def is_between_episodes(self) -> bool:
        return bool(self._first.all())

    def steps_until(self, items: int) -> int:
        """Returns the steps after which each environment will have given this many more items."""
        return self._writer.steps_until(items)

    def make_items(self) -> None:
        """Does the part of `flush` that does not touch the table, which a learner on another thread may be using."""
        with self._policy.stopwatch.timing("replay"):
            self._writer.make_items()

    def flush(self) -> None:
        """Inserts the items that are complete. An automatic actor does this by itself."""
        with self._policy.stopwatch.timing("replay"):
            self._writer.flush()

    def save(self, folder: PathLike) -> None:
        """Writes its recurrent and random state, and the steps that are not yet in the table."""
        with writing(folder, "actor") as partial:
            write_tree(partial, "actor", self.state())

    def restore(self, folder: PathLike) -> None:
        """Loads what `save` wrote. An episode goes on if it is given the observation at which it stopped."""
        self.load_state(open_saved(folder, "actor").read("actor"))

    def state(self) -> dict[str, Any]:
        """Returns what `save` writes, as dicts and lists of arrays, for a checkpoint of your own."""
        snapshot = self.variables.snapshot
        return {
            "writer": self._writer.state(),
            "policy_state": jax.tree.leaves(self._pending.state if self._pending else self._policy.state),
            "policy_calls": self._policy.calls - bool(self._pending),
            "first": self._first,
            "env_steps": self.env_steps,
            "snapshot": snapshot and {"version": snapshot.version, "vectors": jax.device_get(snapshot.vectors)},
            "observed": self._observed,
            "endings": [self._endings.is_settled, self._endings.doubts, self._awaits_reset, self._ended, self._moved],
            **self._stand_ins.state(),
        }

    def load_state(self, saved: Mapping[str, Any]) -> None:
        """Loads what `state` returned."""
        leaves, structure = jax.tree.flatten(self._policy.state)
        if list(map(np.shape, [saved["first"], *saved["policy_state"]])) != list(map(np.shape, [self._first, *leaves])):
            raise TroupeError("the saved actor had another number of environments, or another recurrent state.")
        if saved["snapshot"]:
            self.variables.hold(Snapshot(**saved["snapshot"]))
        self._writer.restore(saved["writer"])
        self._stand_ins.restore(saved, self._writer.blank_step)
        self._policy.state = jax.tree.unflatten(structure, saved["policy_state"])
        self._policy.calls, self._first, self.env_steps = saved["policy_calls"], saved["first"], saved["env_steps"]
        self._pending, self._observed, self._was_restored = None, saved["observed"], True
        endings = saved.get("endings", [False, 0, False, *np.zeros((2, len(self._first)), bool)])  # 0.1 saved none
        self._endings.is_settled, self._endings.doubts, self._awaits_reset, self._ended, self._moved = endings

    def _complete_step(self, result: dm_env.TimeStep, info: Any) -> Trajectory:
        (seen, action, extras, state), self._pending = self._pending_action(), None
        step_type, reward, discount, following = result
        first: Any = self._first
        last = step_type == _LAST
        self._policy.start_episodes(last)
        self._first, extras = last, with_info(extras, info)
        self.env_steps += len(last)
        return Trajectory(seen, action, reward, discount, first, last, following, extras, state, self._version)

    def _check_follows_observed(self, seen: Nest) -> None:
        """Refuses observations that do not join up into episodes. After a restore, a break starts a new episode."""
        pairs = zip(jax.tree.leaves(seen), jax.tree.leaves(self._observed), strict=True)
        broken = ~self._first & np.any([(a != b).reshape(len(a), -1).any(axis=1) for a, b in pairs], axis=0)
        if broken.any() and not self._was_restored:
            where = f" in environment {broken.argmax()}" if self._reader.is_batched else ""
            raise TroupeError(
                f"select_action got another observation{where} than observe last did, though no episode had ended. "
                "Pass the same one, or call end_episodes first if you have reset the environment."
            )
        if self._endings.is_false(self._ended, self._moved, self._observed, seen):
            raise TroupeError(
                "each new episode begins with the observation that ended the one before. Give observe an episode's "
                "last observation, and select_action the one from reset. A gymnasium vector environment needs "
                "AutoresetMode.SAME_STEP, its info passed to observe, and environments that return a new array each "
                "time. If the task truly goes on from there, report no ending, or call end_episodes."
            )
        self._ended, self._awaits_reset = np.zeros_like(broken), False
        if broken.any():
            self._end_episodes(broken)

    def _place(self, observation: Nest) -> Nest:
        """Transfers an observation only once, although one rollout's last is also the next one's first."""
        if observation is not self._placed[0]:
            self._use_latest_parameters()  # which decides where the policy runs
            self._placed = observation, self._policy.place(observation)
        return self._placed[1]

    def _use_latest_parameters(self) -> None:
        if (snapshot := self.variables.held()) is self._snapshot:
            return
        self._policy.use_vectors(snapshot.vectors, self.variables.unflatten)
        self._snapshot, self._version = snapshot, np.full(self._reader.count, snapshot.version, np.int32)
        if table := self._writer.table:
            for name in snapshot.max_priorities.keys() & table.by_name.keys():
                table[name].max_priority = snapshot.max_priorities[name]

    def _end_episodes(self, rows: np.ndarray) -> None:
        self._writer.end_episodes(rows)
        self._policy.start_episodes(rows)
        self._first = self._first | rows

    def _pending_action(self) -> _Pending:
        if self._pending is None:
            raise TroupeError(
                "the actor has no action whose result it could observe. Call select_action, step the environment, "
                "and then observe once. An episode's first observation goes to select_action alone."
            )
        return self._pending

    def _refuse_if_pending(self) -> None:
        if self._pending is not None:
            raise TroupeError(
                "the actor has not observed the result of its last action. Call observe after each step, or "
                "end_episodes if that action was never taken. To act without learning, use parts.policy(learner)."
            )
