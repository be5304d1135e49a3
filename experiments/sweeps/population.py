"""Population-based training (Jaderberg et al., 2017), with truncation selection and perturbation.

Members train from one evaluation to the next: a generation. Then the worst take the state of the best, and perturb
their settings. `sweep.json` holds the steps of the pauses so far, and the copies that have been decided but not yet
made, so a kill changes nothing. Everything else is read from the members' folders.

A member that `troupe resume` has taken beyond a pause keeps its work. It neither copies nor is copied until the others
have caught up with it.
"""

import dataclasses
import json
import math
import random
from typing import Any

from ...configs.numbers import describe_numbers
from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from ...runtime.interrupts import Interrupted, Interrupts
from ..storage.finishes import as_it_ended
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import FORMAT_VERSION, SCHEDULE, member_place, write_results
from .history import Generation, ancestors, read_generations, values_at
from .matches import AGAINST_MEMBERS, RIVALS, Player, read_scores, write_score
from .ranking import Ranking
from .results import PopulationResult, ranked
from .search_space import Values
from .stored_run import ChangedRunError
from .study import Study

_LAST_EPISODES = 100


@dataclasses.dataclass
class _Pause:
    """The members once they have trained up to `until`. By member, `steps` has the step of the evaluation there."""

    until: int
    members: list[dict[str, Any]]
    steps: dict[int, int]
    untouchable: set[int]  # members that the user has taken further or given other settings
    by_matches: bool = False

    @property
    def reached(self) -> int:
        return max(self.steps.values())


def train_population(study: Study) -> PopulationResult:
    state = study.state
    if not state.trials:
        draws = study.space.spread(study.options.population or 0, random.Random(study.run.seed))
        state.trials.extend({"values": values} for values in draws)
        state.save()
    _make_copies(study)
    pauses = [each for each in state.pauses if each[1] < study.run.steps]
    for end in study.evaluations():
        after = pauses[-1][1] if pauses else -1
        if end <= after:  # also where one batch spans several evaluations
            continue
        pause = _train(study, after, end)
        if pause.reached >= study.run.steps:
            break
        pauses.append([end, pause.reached])
        state.pauses.append(pauses[-1])
        state.copies.extend(_decide_copies(study, pause))
        state.save()
        _make_copies(study)
    return _result(study, pauses, pause)


def choose_copies(
    scores: list[float | None], failed: set[int], share: float, ranking: Ranking, draws: random.Random
) -> dict[int, int]:
    """Whom each weak member copies. One that has failed is always weak, and none copies a member that is no better."""
    scored = {member: ranking.sign * score for member, score in enumerate(scores) if score is not None}
    order, count = sorted(scored, key=scored.__getitem__, reverse=True), math.ceil(share * len(scores) - 1e-9)
    strong = order[: max(min(count, len(scores) // 2), 0)]
    weak = [*sorted(failed), *order[len(strong) :][::-1]][: max(count, len(failed))] if strong else []
    copies = {member: draws.choice(strong) for member in weak}
    return {member: source for member, source in copies.items() if scored.get(member, -math.inf) < scored[source]}


def _folder(study: Study, member: int) -> RunFolder:
    return study.run_folder(member_place(member))


def _is_beyond(study: Study, member: int, steps: int) -> bool:
    """Whether the member's newest checkpoint is of a later step."""
    from ..storage.checkpoints import newest_checkpoint  # loads JAX

    newest = newest_checkpoint(_folder(study, member).checkpoints, only="policy")
    return newest is not None and (newest.read("policy")["steps"]["last"] or 0) > steps


def _train(study: Study, after: int, end: int) -> _Pause:
    """Train one generation, from the pause at step `after`."""
    first, pause_at = [trial["values"] for trial in study.state.trials], end if end < study.run.steps else math.inf
    jobs = [study.job(n, study.run.seed + n, values, member_place(n), pause_at) for n, values in enumerate(first)]
    if all(map(study.failure, jobs)):  # that ended the last command, and its cause may have been mended since
        for job in jobs:
            study.run_folder(job.place).clear_failure()
    pause = _Pause(end, [], {}, set())
    for number, score in enumerate(study.carry_out(jobs, after)):
        folder = _folder(study, number)
        member: dict[str, Any] = {"values": values_at(folder, first[number], after), "score": None}
        pause.members.append(member)
        if isinstance(score, TroupeError):
            member["failure"] = str(score)
            pause.untouchable |= {number} if isinstance(score, ChangedRunError) else set()
        elif row := next(read_rows(folder.metrics_file, end - 1), None):
            member["score"], pause.steps[number] = score, row["steps"]
        else:
            member["failure"] = f"a callback has stopped it before step {end:,}."
    if not pause.steps:
        raise TroupeError(f"every member of the population has failed. The first: {pause.members[0]['failure']}")
    if pause.reached < study.run.steps:
        pause.untouchable |= {number for number in range(len(jobs)) if _is_beyond(study, number, pause.reached)}
    _rank_by_matches(study, pause)
    scores = " ".join("-" if each["score"] is None else f"{each['score']:.4g}" for each in pause.members)
    title = dataclasses.replace(study.ranking, by_matches=pause.by_matches).title
    study.say(f"Step {pause.reached:,}: {title} {scores}")
    return pause


def _rank_by_matches(study: Study, pause: _Pause) -> None:
    """In a zero-sum game, score the members by matches, and keep those scores in their folders."""
    numbers = [n for n in pause.steps if pause.members[n]["score"] is not None and n not in pause.untouchable]
    returns, folders = [pause.members[n]["score"] for n in numbers], {n: _folder(study, n) for n in numbers}
    if not numbers or not study.matches.are_needed(returns, list(folders.values())):
        return
    kept = {number: read_scores(folder, AGAINST_MEMBERS) for number, folder in folders.items()}
    scores = {number: each[pause.until] for number, each in kept.items() if pause.until in each}
    if len(scores) < len(numbers):
        players = {number: [Player(folder.path, pause.steps[number])] for number, folder in folders.items()}
        scores = {number: each[0] for number, each in study.matches.league(players, returns[0])[0].items()}
        if not scores and any(kept.values()):  # earlier matches had winners, so the game is not a cooperative one
            scores = dict.fromkeys(numbers, returns[0])
        for number, score in scores.items():
            write_score(folders[number], AGAINST_MEMBERS, pause.until, score)
    for number in range(len(pause.members)) if scores else ():
        pause.members[number]["score"], pause.by_matches = scores.get(number), True


def _decide_copies(study: Study, pause: _Pause) -> list[dict[str, Any]]:
    members, draws = pause.members, random.Random(f"{study.run.seed} {pause.until}")
    failed = {number for number, member in enumerate(members) if "failure" in member} - pause.untouchable
    scores = [None if number in pause.untouchable else member["score"] for number, member in enumerate(members)]
    return [
        {
            "member": weak,
            "source": strong,
            "before": members[weak]["values"],
            "after": study.space.perturb(members[strong]["values"], draws),
            "replaced": {key: value for key, value in members[weak].items() if key != "values"},
        }
        for weak, strong in choose_copies(scores, failed, study.options.replace_share, study.ranking, draws).items()
    ]


def _make_copies(study: Study) -> None:
    """Make the copies that were decided at the last pause. A first Ctrl-C waits for them."""
    if not (copies := study.state.copies):
        return
    from .copying import copy_member  # loads JAX

    with Interrupts() as interrupts, interrupts.deferred(), interrupts.patient():
        for copy in copies:
            weak, strong = copy["member"], copy["source"]
            # After a kill, the user may have resumed either of them.
            if not any(_is_beyond(study, number, study.state.pauses[-1][1]) for number in (weak, strong)):
                source, target = _folder(study, strong), _folder(study, weak)
                copy_member(source, target, study.run.seed + weak, copy["before"], copy["after"], copy["replaced"])
                study.say(f"  member {weak} copies {strong}, with {describe_numbers(copy['after'])}")
        copies.clear()
        study.state.save()
    if interrupts.received:
        raise Interrupted(interrupts.received, "the same command goes on from where each member was saved.")


def _result(study: Study, pauses: list[list[int]], last: _Pause) -> PopulationResult:
    from ..results.loading import evaluate
    from .lineage import draw_lineage

    members, ranking = last.members, dataclasses.replace(study.ranking, by_matches=last.by_matches)
    folders, first = [_folder(study, n) for n in range(len(members))], [each["values"] for each in study.state.trials]
    generations: list[Generation] = read_generations(folders, first, pauses, ranking)
    generations.append({"until": last.until, "steps": last.reached, "members": members})
    line = ancestors(generations, best := (order := ranked(members, ranking))[0])
    schedule: list[dict[str, Any]] = []
    ends: list[float] = []
    for before, generation, member in zip([None, *generations], generations, line, strict=False):
        values: Values = generation["members"][member]["values"]
        if not schedule or (member, values) != (schedule[-1]["member"], schedule[-1]["values"]):
            schedule.append({"steps": before["steps"] if before else 0, "member": member, "values": values})
            ends += [before["until"]] if before else []
    stored = {"format": FORMAT_VERSION, "best": member_place(best), "schedule": schedule}
    write_atomically(study.folder.handle / SCHEDULE, json.dumps(stored, indent=1) + "\n")
    write_atomically(study.folder.handle / "lineage.png", draw_lineage(generations, line, ranking, study.space))
    write_results(study.folder.handle, member_place(best), last.steps[best], generations=generations)
    segments = list(zip([*ends, math.inf], [each["values"] for each in schedule], strict=True))
    rivals = [
        Player(folders[n].path, last.steps[n])
        for n in order[:RIVALS]
        if last.by_matches and members[n]["score"] is not None
    ]
    rerun = study.rerun(member_place(best), segments, rivals) if study.options.rerun else []
    folder = _folder(study, best).path
    if rivals:
        again = study.matches.score(rivals[0], rivals[1:] or rivals, _LAST_EPISODES)
    else:
        again = evaluate(as_it_ended(folder, last.steps[best]), episodes=_LAST_EPISODES).mean_return
    picture = folder.with_name("lineage.png")
    return PopulationResult(folder, again, schedule, rerun, members, picture, ranking, generations)
