"""`report` puts together all that is known of some runs, and writes it as one HTML file."""

import base64
import contextlib
import dataclasses
import datetime
import importlib.metadata
import importlib.resources
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...configs.settings import whole_number
from ...runtime.errors import TroupeError, import_extra, readable_number, warn
from ...runtime.files import PathLike, write_atomically
from ...runtime.references import is_scripted
from ...runtime.users_code import describe, is_users_error, showing_users_frames
from ..advice.diagnosing import FIGURES, Diagnosis, diagnose, obstacle_to_play
from ..results.estimates import FAILED, Estimate, interquartile_mean
from ..results.groups import (
    Folders,
    FoundRun,
    Group,
    by_seed,
    describe_size,
    find_runs,
    group_runs,
    split_by,
    split_players,
    task_of,
)
from ..storage.run_folder import RERUN, SWEEP
from ..storage.sweep_file import pruned_at, read_winner
from .outcome import Outcome, filmed, logged, played
from .repeating import Repetition, repetition_of_run, repetition_of_sweep
from .searches import scores_by_setting
from .series import Series, read_series

if TYPE_CHECKING:
    from .charts import Chart

_CURVES = {
    "eval_return": "Return in evaluation",
    "episode_return": "Return in training, with exploration",
    "estimated_return": "Estimated discounted return",
    "eval_success_rate": "Success rate in evaluation",
    "episode_length": "Length of training episodes",
}
_MOST_METRICS = 60


class Standing(NamedTuple):
    label: str
    size: str
    score: Estimate | None
    state: str


@dataclasses.dataclass
class Section:
    """What the page shows of one task. Where it shows a single run, that is the `featured` one."""

    task: str
    featured: FoundRun
    state: str
    standings: list[Standing]
    outcome: Outcome | None = None
    curves: list["Chart"] = dataclasses.field(default_factory=list)
    searched: list["Chart"] = dataclasses.field(default_factory=list)
    lineage: str | None = None  # a population's, as a PNG file in Base64
    diagnosis: Diagnosis | None = None
    metrics: list["Chart"] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    video: str | None = None
    repetition: Repetition | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """A part that needs the run's code or environment may fail. The page then says so, and keeps the rest."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, TroupeError) or is_users_error(error)):
                raise
            self.notes.append(f"This report has no {part}: {describe(error)}")


@showing_users_frames
def report(
    folders: Folders,
    out: PathLike = "report.html",
    *,
    against: Any = (),
    labels: Sequence[str] = (),
    episodes: int = 30,
    plays: bool = True,
    video: bool = True,
) -> Path:
    """Write a report on runs, sweeps or populations as one HTML file, and return its path. It needs the `report` extra.

    On each task, the best run plays `episodes` new episodes. So do random play and whatever `against` names, which is
    a function or a list of them. Without `plays`, the report comes from the logs alone, and no environment is made.
    """
    path, episodes = Path(out), whole_number(episodes, "episodes", 1)
    if path.suffix.lower() not in (".html", ".htm"):
        raise TroupeError(f"a report's name must end in .html, and {path.name} does not.")
    jinja2, _ = (import_extra(name, "report", "troupe report") for name in ("jinja2", "bokeh"))
    from . import charts

    folders, players = split_players(folders, against)
    if wrong := next((each for each in players if not (is_scripted(each) or Path(each).is_dir())), None):
        raise TroupeError(f"--against takes MODULE:FUNCTION, as in rules:thermostat, or a run. {wrong} is neither.")
    if players and not plays:
        raise TroupeError("--against needs to play, which --no-plays forbids. Leave one out.")
    runs, notes = find_runs(folders, labels)
    sections = [
        _section(task, own, players, episodes if plays else 0, video)
        for task, own in split_by(runs, lambda run: task_of(run, "eval_return")).items()
    ]
    for note in [*notes, *(note for each in sections for note in each.notes)]:
        warn(note)
    scripts, elements = charts.embedded([c for each in sections for c in (*each.curves, *each.searched, *each.metrics)])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = readable_number
    page = environment.from_string(importlib.resources.files(__package__).joinpath("report.html").read_text()).render(
        title=", ".join(Path(each).absolute().name for each in folders),
        sections=sections,
        notes=notes,
        scripts=scripts,
        elements=elements,
        figure_names=FIGURES,
        date=datetime.date.today(),
        version=importlib.metadata.version("troupe-rl"),
    )
    write_atomically(path, page.encode(errors="replace"), make_folder=True)
    return path


def _section(task: str, runs: Group, players: Sequence[Any], episodes: int, video: bool) -> Section:
    series = {run: read_series(run.folder) for run in runs}
    groups = dict(sorted(group_runs(runs).items(), key=lambda pair: -_rank(pair[1], series)))
    featured, sweep = _featured(groups, series)
    standings = [_standing(label, group, series) for label, group in groups.items()] if len(runs) > 1 else []
    if sweep and (repeats := sorted((sweep / RERUN).glob("*/*/run.json"), key=lambda each: each.stat().st_mtime)):
        again = find_runs(repeats[-1].parents[1])[0]  # A sweep that has grown may have had earlier winners.
        theirs = {run: read_series(run.folder) for run in again}
        standings.insert(0, _standing("the winner, on fresh seeds", again, theirs))
    section = Section(task, featured, _state_of(featured), standings, logged(featured, series[featured]))
    _play(section, players, episodes, video)
    _draw(section, groups, series, sweep)
    section.seconds = {name[5:]: each.last for name, each in series[featured].items() if name.startswith("time/")}
    with section.optional("settings"):
        section.repetition = repetition_of_sweep(sweep) if sweep else repetition_of_run(featured.folder)
    return section


def _play(section: Section, players: Sequence[Any], episodes: int, video: bool) -> None:
    run, has_played = section.featured, False
    if players:  # The user has asked for these, so a failure is an error.
        section.outcome, has_played = played(run, players, episodes), True
    with section.optional("new episodes") if episodes and not players else contextlib.nullcontext():
        if episodes and not players and not obstacle_to_play(run.folder, run.folder.load_configs()[0]):
            section.outcome, has_played = played(run, (), episodes), True
    with section.optional("diagnosis"):
        section.diagnosis = diagnose(run.folder.path, plays=has_played)
    if has_played and video:
        with section.optional("video"):
            section.video = filmed(run)


def _draw(
    section: Section, groups: Mapping[str, Group], series: Mapping[FoundRun, Mapping[str, Series]], sweep: Path | None
) -> None:
    from . import charts

    own, rivals = series[section.featured], section.outcome.rivals if section.outcome else ()
    drawn = dict(list(groups.items())[: len(charts.COLOURS)])
    for name, title in (_CURVES | {name: name for name in own if name.startswith("eval_info/")}).items():
        lines = {label: [series[run][name] for run in group if name in series[run]] for label, group in drawn.items()}
        levels = {each.name: each.score.value for each in rivals if name in ("eval_return", "episode_return")}
        section.curves += [charts.curves(title, lines, levels, height=280)] if any(lines.values()) else []
    names = [name for name in own if name.startswith(("learner/", "validation/"))]
    for name in sorted(names, key=lambda name: ("_norm/" in name, name))[:_MOST_METRICS]:
        section.metrics.append(charts.curves(name.removeprefix("learner/"), {name: [own[name]]}, {}, height=170))
    if sweep:
        members = [run for run in series if _sweep_of(run) == sweep]
        section.searched = [charts.scores_against(*each) for each in scores_by_setting(sweep, members, series).items()]
        if (picture := sweep / "lineage.png").is_file():
            section.lineage = base64.b64encode(picture.read_bytes()).decode()


def _featured(
    groups: Mapping[str, Group], series: Mapping[FoundRun, Mapping[str, Series]]
) -> tuple[FoundRun, Path | None]:
    """Returns a sweep's winner with that sweep, or else the best group's median seed, which is a typical one."""
    best = sorted(next(iter(groups.values())), key=lambda run: _rank([run], series))
    runs, middle = [run for group in groups.values() for run in group], best[(len(best) - 1) // 2]
    if len(runs) == 1 or not (sweep := _sweep_of(best[0])):
        return middle, None
    winner = sweep / (read_winner(sweep)[0] or "")
    return next((run for run in runs if run.folder.path == winner), middle), sweep


def _sweep_of(run: FoundRun) -> Path | None:
    return next((each for each in run.folder.path.parents[:2] if (each / SWEEP).is_file()), None)


def _score(group: Group, series: Mapping[FoundRun, Mapping[str, Series]]) -> Estimate | None:
    """Returns the IQM of the seeds' latest evaluations. A seed that has failed counts as the worst, as in `compare`."""

    def latest(run: FoundRun) -> list[float]:
        return (
            [FAILED] if run.failure() else [series[run][name].last for name in ["eval_return"] if name in series[run]]
        )

    seeds = [np.mean(scores) for repeats in by_seed(group) if (scores := [x for run in repeats for x in latest(run)])]
    return score if seeds and (score := interquartile_mean([np.array(seeds)])).value != FAILED else None


def _rank(group: Group, series: Mapping[FoundRun, Mapping[str, Series]]) -> float:
    return score.value if (score := _score(group, series)) else FAILED


def _standing(label: str, group: Group, series: Mapping[FoundRun, Mapping[str, Series]]) -> Standing:
    states = split_by(group, lambda run: _state_of(run).partition(":")[0])
    state = ", ".join(name if len(states) == 1 else f"{len(runs)} {name}" for name, runs in states.items())
    return Standing(label, describe_size(group), _score(group, series), state)


def _state_of(run: FoundRun) -> str:
    if run.folder.summary_file.is_file():
        return "finished"
    if failure := run.folder.read_failure():
        return f"failed: {failure}"
    return "pruned" if pruned_at(run.folder.path) else "not finished"
