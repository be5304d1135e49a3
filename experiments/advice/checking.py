"""`check` plays an environment at random, describes it, and finds what would keep any agent from learning it."""

import contextlib
import dataclasses
import functools
import json
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from ...actors.exploration import random_action_on_host
from ...configs.layers import Layer
from ...configs.run import RunConfig
from ...configs.settings import Setting, settings_of
from ...environments.host.pools import BadOutputError
from ...environments.opening import open_environment
from ...environments.specs.checks import BadValueError
from ...environments.specs.spaces import Nest, by_path, describe
from ...environments.specs.spec import EnvironmentSpec
from ...runtime import users_code
from ...runtime.errors import TroupeError, readable_number
from ...runtime.user_instances import is_instance, using_instance, width_of
from .environment_findings import findings_in
from .findings import Finding, describe_findings
from .play import MOST_ENTRIES, Steps, play

_MOST_STEPS, _REPLAYED_STEPS = 50_000, 2000
_MOST_SCALES = 24  # A part with more entries is described as a whole.


@dataclasses.dataclass(frozen=True)
class Check:
    """What random play has shown, with the likeliest of the `findings` first. Its text is a report.

    `scales` has the `low`, `high`, `mean` and `std` of the reward and of each entry of the observation.
    If the environment raised an error or hung, `was_played` is false, and there is only that finding.
    """

    env: str
    findings: list[Finding]
    was_played: bool = False
    observation: str | None = None
    action: str | None = None
    steps: int = 0
    steps_per_second: float | None = None
    episodes: int = 0
    terminated_episodes: int = 0
    episode_length: Mapping[str, float] | None = None
    random_return: float | None = None
    random_return_std: float | None = None
    scales: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)

    def json(self) -> str:
        """Returns all its fields as one JSON object."""
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        return "\n".join([*(self._describe_play() if self.was_played else ()), describe_findings(self.findings)])

    def _describe_play(self) -> Iterator[str]:
        yield f"{self.env}, played at random for {self.steps:,} steps"
        yield f"observation    {self.observation}\naction         {self.action}"
        yield f"speed          {self.steps_per_second:,.0f} steps a second"
        if lengths := self.episode_length:
            ends = f"{self.terminated_episodes:,} terminated, {self.episodes - self.terminated_episodes:,} truncated"
            spread = f"{lengths['low']:,.0f} to {lengths['high']:,.0f} steps, {lengths['mean']:,.1f} on average"
            yield f"episodes       {ends}; {spread}"
            mean, std = (readable_number(each or 0.0) for each in (self.random_return, self.random_return_std))
            yield f"random return  {mean}, with a standard deviation of {std}"
        width = max(map(len, self.scales))
        yield "\n" + " " * width + "".join(f"{title:>12}" for title in self.scales["reward"])
        for name, scale in self.scales.items():
            yield name.ljust(width) + "".join(readable_number(number).rjust(12) for number in scale.values())
        yield ""


def check(
    env: Any,
    *,
    env_args: Mapping[str, Any] | None = None,
    observation_keys: Sequence[str] = (),
    seed: int = 0,
    seconds: float = 10.0,
    timeout: float = 30.0,
) -> Check:
    """Play an environment at random, for 50,000 steps or about `seconds`, and return a `Check`.

    `env` is an id, a factory or an instance. It runs on another thread, and counts as hung if it takes longer than
    `timeout` seconds to be made, reset or stepped. Python cannot end a thread, so one that hangs is left behind.
    """
    seconds = Setting("seconds", float, 0.0, {"above": 0}).convert(seconds, "seconds")
    timeout = Setting("timeout", float, 0.0, {"above": 0}).convert(timeout, "timeout")
    with using_instance(env) as name:
        given = Layer({"env": name, "env_args": env_args or {}, "observation_keys": observation_keys, "seed": seed})
        run = RunConfig(**given.convert(settings_of(RunConfig), "check"))
        trial = _Trial(run, width_of(env) if is_instance(env) else 1, seconds)
        thread = threading.Thread(target=trial.run, name="check", daemon=True)
        thread.start()
        while not wait([trial.outcome], timeout=0.05).done:
            if time.monotonic() - trial.last_sign > timeout:
                return Check(str(run.env), [_hangs(thread, trial.steps, timeout)])
    return trial.outcome.result()


class _Trial:
    """Plays once at length, and twice more from the same seed: with the same actions, and with others."""

    def __init__(self, run: RunConfig, count: int, seconds: float) -> None:
        self._run, self._count, self._seconds = run, count, seconds
        self.outcome: Future[Check] = Future()
        self.last_sign, self.steps = time.monotonic(), 0
        self._spec: EnvironmentSpec | None = None

    def run(self) -> None:
        try:
            self.outcome.set_result(self._study())
        except BaseException as error:
            if self._is_the_environments(error):
                message = f"at step {self.steps:,}, {users_code.describe(error)}"
                finding = Finding("raises", message, "Fix that, and check again.", {"step": self.steps})
                self.outcome.set_result(Check(str(self._run.env), [finding]))
            else:
                self.outcome.set_exception(error)

    def _is_the_environments(self, error: BaseException) -> bool:
        """An unknown name or an argument that does not fit is a mistake in the command, and so no finding."""
        is_bad_output = isinstance(error.__context__, BadOutputError | BadValueError)
        return self._spec is not None or is_bad_output or not isinstance(error, TroupeError)

    def _study(self) -> Check:
        steps, is_simulator = self._play(0, _MOST_STEPS, self._seconds * 0.8)
        replay = functools.partial(
            self._play, steps=min(_REPLAYED_STEPS, steps.reward.size), seconds=self._seconds / 10
        )
        replays = None if is_simulator else (replay(0)[0], replay(1)[0])  # A simulator cannot be made a second time.
        spec = self._spec
        assert spec
        returns, lengths = (np.array([getattr(each, name) for each in steps.episodes]) for name in ("score", "length"))
        return Check(
            env=str(self._run.env),
            findings=list(findings_in(spec, steps, replays)),
            was_played=True,
            observation=describe(spec.observation),
            action=describe(spec.action),
            steps=steps.reward.size,
            steps_per_second=float(self._count / steps.seconds[min(len(steps.seconds) - 1, 1) :].mean()),
            episodes=len(returns),
            terminated_episodes=int(steps.terminated.sum()),
            episode_length=_scale(lengths) if steps.episodes else None,
            random_return=float(returns.mean()) if steps.episodes else None,
            random_return_std=float(returns.std()) if steps.episodes else None,
            scales={"reward": _scale(steps.reward), **dict(_observation_scales(spec, steps))},
        )

    def _play(self, action_seed: int, steps: int, seconds: float) -> tuple[Steps, bool]:
        random, self.steps = np.random.default_rng([self._run.seed, action_seed]), 0

        def act(observation: Nest, first: np.ndarray) -> Nest:
            self.last_sign, self.steps = time.monotonic(), self.steps + 1
            return random_action_on_host(environment.spec, observation, self._count, random)

        self.last_sign = time.monotonic()
        with contextlib.closing(open_environment(self._run, self._count, [self._run.seed], self._spec)) as environment:
            self._spec = environment.spec
            return play(environment, act, steps, seconds), environment.is_simulator


def _hangs(thread: threading.Thread, step: int, timeout: float) -> Finding:
    frames = list(traceback.walk_stack(sys._current_frames().get(thread.ident or 0)))
    own = [each for each in frames if users_code.is_users_module(each[0].f_globals)] or frames
    (place,) = traceback.StackSummary.extract(iter(own[:1]))
    return Finding(
        "hangs",
        f"at step {step:,}, the environment gave no answer for {timeout:g} s. It was at "
        f"{place.filename}:{place.lineno}, `{place.line}`.",
        "See what that line waits for. If the environment is only slow, raise --timeout.",
        {"step": step, "seconds": timeout},
    )


def _scale(values: np.ndarray) -> dict[str, float]:
    values = values.astype(np.float64)
    return {
        "low": values.min().item(),
        "high": values.max().item(),
        "mean": values.mean().item(),
        "std": values.std().item(),
    }


def _observation_scales(spec: EnvironmentSpec, steps: Steps) -> Iterator[tuple[str, dict[str, float]]]:
    parts, start = by_path(spec.observation, "observation"), 0
    stride = -(-sum(space.size for space in parts.values()) // MOST_ENTRIES)
    for path, space in parts.items():
        values = steps.observation[..., -(-start // stride) : -(-(start + space.size) // stride)]
        values, start = values if space.is_continuous else values + space.low.min(), start + space.size
        if stride == 1 and 1 < space.size <= _MOST_SCALES:
            yield from ((f"{path}[{index}]", _scale(values[..., index])) for index in range(space.size))
        elif values.size:
            yield path, _scale(values)
