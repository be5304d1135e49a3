"""Opens the environments that a run trains on in the learner's own process."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ...configs.run import RunConfig
from ...environments import EnvironmentSpec
from ...environments.host.batched import BatchedEnvironment
from ...environments.host.calls import Call
from ...environments.opening import may_be_a_simulator, open_environment
from ...runtime.errors import TroupeError
from ...runtime.seeds import Stream


class TrainingEnvironments:
    """Opens each actor's environments. A robot or simulator may exist only once, so it is opened `first`, for the spec.

    `saved` is the checkpoint's training state, and `calls` are those that callbacks have made on the environments.
    """

    def __init__(
        self,
        run: RunConfig,
        config: Any,
        stored: EnvironmentSpec | None,
        saved: Mapping[str, Any],
        calls: Sequence[Call],
        closing: contextlib.ExitStack,
    ) -> None:
        self._run, self._config, self._calls, self._closing = run, config, calls, closing
        opens_others = run.dataset or run.actors or run.eval_episodes or run.hindsight or run.demonstrations
        self.may_open_others = bool(opens_others) or config.num_envs > 1
        self.first: BatchedEnvironment | None = None
        if not self.may_open_others or (not (run.dataset or run.actors) and may_be_a_simulator(run)):
            seed = (saved["loop"] or {}).get("seeded_at", saved["counters"]["env_steps"]) if saved else 0
            self.first = self.open(stored, seed)
            if self.first.is_simulator and run.eval_env_args:
                raise TroupeError(
                    f"{run.env} is a simulator, and is evaluated in its one instance. Drop eval_env_args."
                )

    def open(self, spec: EnvironmentSpec | None, seed: int, actor: int = 0) -> BatchedEnvironment:
        """Returns one actor's batch of environments. An actor thread must close its own."""
        if self.first:
            return self.first
        seeds = (self._run.seed, seed, Stream.ENVIRONMENT, *([actor] if actor else []))
        opened = open_environment(self._run, self._config.num_envs, seeds, spec, calls=self._calls)
        return opened if self._run.actor_threads else self._closing.enter_context(contextlib.closing(opened))
