"""Lists every command, and defines those that sweep or use runs. They import JAX only when they run."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .. import experiments
from ..configs.catalog import BUILT_IN
from ..configs.layers import Layer, file_layers, presets_of
from ..configs.run import Which
from ..configs.settings import setting
from ..configs.sweep import SweepConfig
from ..runtime.errors import TroupeError
from .advice_commands import Check, Diagnose
from .log_commands import Estimate, Import
from .run_commands import Actor, Command, Key, Learner, Replay, Resume, Train


def _count_episodes(result: Any) -> str:
    return f"{result.episodes} episode" + ("" if result.episodes == 1 else "s")


def _score_of(result: Any) -> str:
    return f"return {result.mean_return:.1f} ± {result.std_return:.1f} over {_count_episodes(result)}"


def _with_interval(estimate: Any) -> dict[str, float | None]:
    return {"mean": estimate.value, "low": estimate.low, "high": estimate.high}


@dataclass(frozen=True, kw_only=True)
class _UsesPolicy(Command):
    usage = "DIR"
    checkpoint: Which = setting("last", "The run's policy: last, best, or the step of a kept checkpoint.")


@dataclass(frozen=True, kw_only=True)
class _Plays(_UsesPolicy):
    seed: int = setting(0, "Seed of the episodes.", at_least=0)
    env: str | None = setting(None, "Another environment with the same spaces, or a function's.")
    env_args: dict[str, Any] | None = setting(
        None, "Arguments of the environment, on top of the run's unless --env names another."
    )


@dataclass(frozen=True, kw_only=True)
class Eval(_Plays):
    """Play episodes with a run's policy, or with MODULE:FUNCTION."""

    episodes: int = setting(10, "Episodes to play.", at_least=1)
    max_steps: int | None = setting(
        None, "Cut an episode at this length; by default the run's eval_max_steps.", at_least=1
    )
    sample: bool | None = setting(None, "Draw actions as actors do, in place of the best; by default as the run did.")
    json: bool = setting(False, "Print one JSON object and nothing else.")
    video: str | None = setting(None, "Film the episodes into this .mp4 or .gif file.")
    against: str | None = setting(None, "Another run, random or MODULE:FUNCTION, to play the same episodes or a game.")
    info: tuple[str, ...] = setting((), "Keys of the environment's info to add up over each episode.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # environments print too
            result = experiments.evaluate(words[0], **{key: each for key, each in vars(self).items() if key != "json"})
        print(json.dumps(self._fields(result)) if self.json else "\n".join(self._lines(result)))

    def _fields(self, result: Any) -> dict[str, Any]:
        names = ("mean_return", "std_return", "episodes", "cut_episodes", "checkpoint", "checkpoint_steps")
        fields = {name: getattr(result, name) for name in names} | result.info
        if isinstance(result, experiments.PairedEvaluation):
            fields["against"] = {name: getattr(result.against, name) for name in names[:4]} | result.against.info
            fields["difference"] = _with_interval(result.difference)
            fields["differences"] = {name: _with_interval(each) for name, each in result.info_differences.items()}
        elif self.against:
            seats = result.seats | {"all seats": result.total}
            fields["seats"] = {seat: each._asdict() | {"interval": each.interval} for seat, each in seats.items()}
            fields["repeated_seats"] = result.repeated_seats
        return fields

    def _lines(self, result: Any) -> Iterator[str]:
        step = "" if result.checkpoint_steps is None else f" (step {result.checkpoint_steps:,})"
        which = f"{self.checkpoint} " if isinstance(self.checkpoint, str) else ""
        yield _score_of(result) + (f", with the {which}checkpoint{step}" if result.checkpoint is not None else "")
        if result.cut_episodes:
            yield f"{result.cut_episodes} of them had not ended at the step limit, and were cut (--max-steps)"
        yield from (f"{name} {mean:.4g}" for name, mean in result.info.items())
        if isinstance(result, experiments.PairedEvaluation):
            yield f"against {self.against}: {_score_of(result.against)}"
            yield from (f"{name} {mean:.4g}" for name, mean in result.against.info.items())
            for name, (mean, low, high) in {"return": result.difference, **result.info_differences}.items():
                interval = "one episode gives no interval" if low is None else f"95% interval {low:+.4g} to {high:+.4g}"
                yield f"difference in {name}: {mean:+.4g} ({interval})"
        elif self.against:
            yield from (f"{seat}: {each}" for seat, each in (result.seats | {"all seats": result.total}).items())
            if seats := " or ".join(result.repeated_seats):
                advice = "With --sample, both sides draw their moves."
                yield f"All {self.episodes} games as {seats} were the same game, so it counts once. {advice}"


@dataclass(frozen=True, kw_only=True)
class Record(_Plays):
    """Write the episodes of a run, or of MODULE:FUNCTION, as a dataset."""

    dataset: str | None = setting(None, "An .npz file, or a Minari id (NAME-v0) or folder.")
    episodes: int = setting(50, "Episodes to record.", at_least=1)
    random_fraction: float = setting(0.0, "Share of episodes played with random actions.", at_least=0, at_most=1)

    def __call__(self, words: list[str], settings: Layer) -> None:
        if self.dataset is None:
            raise TroupeError("where to? Add --dataset, with an .npz file or a Minari id.")
        result = experiments.record(words[0], **vars(self))
        print(f"{_count_episodes(result)} of mean return {result.mean_return:.1f} written to {self.dataset}")


@dataclass(frozen=True, kw_only=True)
class Export(_UsesPolicy):
    """Write a run's policy as a file that needs only JAX, or as ONNX."""

    out: str | None = setting(None, "A .jax or .onnx file; by default policy.jax in the run folder.")
    agent: str | None = setting(None, "In a game: the one agent whose policy to write.")
    action_repeat: int | None = setting(
        None, "Steps for which it holds each action; by default as in training. 1 if you repeat them.", at_least=1
    )

    def __call__(self, words: list[str], settings: Layer) -> None:
        print(experiments.export_policy(words[0], **vars(self)))


@dataclass(frozen=True, kw_only=True)
class _ReadsRuns(Command):
    usage = "DIR..."
    labels: list[str] = setting([], "A name for each folder. Folders with different names are kept apart.")
    against: list[str] = setting([], "random or MODULE:FUNCTION, to play for 100 episodes and show beside the runs.")


@dataclass(frozen=True, kw_only=True)
class Plot(_ReadsRuns):
    """Draw the learning curves of runs, or of folders of runs."""

    out: str = setting("curves.png", "The picture: .png, .svg or .pdf.")
    metric: str = setting("episode_return", "A key of metrics.jsonl, such as eval_return.")
    x: Literal["steps", "time", "updates"] = setting("steps", "The horizontal axis.")
    smooth: float = setting(0.0, "Width of a moving average, as a share of each line.", at_least=0, at_most=1)
    band: Literal["interval", "range", "none"] = setting("interval", "What is shaded across seeds.")
    title: str | None = setting(None, "A title for the figure.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        print(experiments.plot(words, **vars(self)))


@dataclass(frozen=True, kw_only=True)
class Report(_ReadsRuns):
    """Write a report on runs, sweeps or populations, as one HTML file."""

    against: list[str] = setting([], "MODULE:FUNCTION of a controller, to play the same episodes as the policy.")
    out: str = setting("report.html", "The file to write.")
    episodes: int = setting(30, "New episodes that the policy plays.", at_least=1)
    plays: bool = setting(True, "Play the run's environment. Otherwise the report comes from the logs alone.")
    video: bool = setting(True, "Film one episode, if the environment can render.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        with contextlib.redirect_stdout(sys.stderr):  # environments print too
            path = experiments.report(words, **vars(self))
        print(path)


@dataclass(frozen=True, kw_only=True)
class Compare(_ReadsRuns):
    """Rank groups of runs, with intervals and the chance that one beats another."""

    metric: str = setting("eval_return", "The key of metrics.jsonl or summary.json whose last value is the score.")
    score_ranges: dict[str, tuple[float, ...]] = setting(
        {}, "ENV=[LOW,HIGH], which count as 0 and 1 across environments; by default the lowest and highest score."
    )
    lower_is_better: bool = setting(False, "Rank the lowest score first, as for a cost.")
    markdown: bool = setting(False, "Print the tables as Markdown.")
    json: bool = setting(False, "Print one JSON object and nothing else.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        if self.json and self.markdown:
            raise TroupeError("choose one of --json and --markdown.")
        with contextlib.redirect_stdout(sys.stderr):  # environments print too
            own = {key: each for key, each in vars(self).items() if key not in ("json", "markdown")}
            found = experiments.compare(words, **own)
        print(found.json() if self.json else found.markdown() if self.markdown else found)


@dataclass(frozen=True, kw_only=True)
class Sweep(Command, SweepConfig):
    """Train several seeds, search over settings, or train a population. Run it again to go on."""

    usage = "AGENT"
    takes = "agent"
    out: str | None = setting(
        None, "The sweep's folder; by default one under sweeps/, named for agent and environment."
    )
    config: str | None = setting(None, "A YAML file of settings. Flags override it.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..experiments.sweeps.launch import run_sweep

        print(run_sweep(words[0], [*file_layers(self.config), settings], self.out, self))


@dataclass(frozen=True, kw_only=True)
class List(Command):
    """Show the agents, the actions that they take, and their presets."""

    def __call__(self, words: list[str], settings: Layer) -> None:
        print(f"{'agent':10}{'learns':14}{'actions':32}presets")
        for name, entry in BUILT_IN.items():
            presets = [*presets_of(name), *(f"{each} --preset accelerator" for each in presets_of(name, "accelerator"))]
            print(f"{name:10}{entry.learns:14}{entry.actions:32}" + f"\n{'':56}".join(presets))
        print("\n`troupe train auto` chooses one of them for you.")
        print("Every agent observes Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Dict or Tuple.")
        print("'any' means those same spaces as actions.")


GROUPS: dict[str, tuple[type[Command], ...]] = {
    "Train": (Check, Train, Resume, Sweep, List),
    "Look at the result": (Eval, Diagnose, Report, Compare, Plot, Export),
    "Work with logs and datasets": (Record, Import, Estimate),
    "Start the roles of a distributed run by hand": (Replay, Learner, Actor, Key),
}
COMMANDS = {command.__name__.lower(): command for commands in GROUPS.values() for command in commands}
