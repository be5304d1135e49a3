"""Population-based training (Jaderberg et al., 2017), with truncation selection and perturbation.

Members train from one evaluation to the next, which is a generation. Then the worst copy the state of the best, and
perturb their hyperparameters. `sweep.json` holds the steps of the pauses so far, and the copies that are chosen but not
yet made, so a kill changes nothing. Everything else is read from the members' folders.
"""

import bisect
import dataclasses
import math
import random
from typing import Any

from ...configs.hyperparameters import describe_hyperparameters
from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from ...runtime.interrupts import Interrupted, Interrupts
from ..results.evaluating import evaluate
from ..storage.changes import read_changes
from ..storage.checkpoints import newest_checkpoint
from ..storage.finishes import as_it_ended
from ..storage.logs import read_rows
from ..storage.run_folder import RunFolder
from ..storage.sweep_file import RESULTS, SCHEDULE, member_place
from .copying import copy_member
from .lineage import draw_lineage
from .matches import AGAINST_MEMBERS, RIVALS, Player, read_scores, write_score
from .ranking import Ranking
from .results import PopulationResult
from .stored_run import ChangedRunError
from .study import Study

MemberRecord = dict[
    str, Any
]  # a member's `values` and `score` in one generation; docs/reference/populations.md lists the rest
_LAST_EPISODES = 100


@dataclasses.dataclass
class _Generation:
    """The members once they have trained up to the evaluation that is due at step `until`."""

    until: int
    members: list[MemberRecord]
    steps: dict[int, int]  # by member, the step at which that evaluation came
    untouchable: set[int]  # members that the user has resumed further or with other settings, which keep that work
    ranking: Ranking

    @property
    def reached(self) -> int:
        return max(self.steps.values())


def train_population(study: Study) -> PopulationResult:
    state = study.state
    if not state.trials:
        draws = study.space.spread(study.options.population or 0, random.Random(study.run.seed))
        state.trials += [{"values": values} for values in draws]
        state.save(study.folder)
    _make_copies(study)
    pauses = [each for each in state.pauses if each[1] < study.run.steps]
    for until in study.evaluations():
        after = pauses[-1][1] if pauses else -1
        if until <= after:  # also where one batch spans several evaluations
            continue
        generation = _train_generation(study, after, until)
        if generation.reached >= study.run.steps:
            break
        pauses.append([until, generation.reached])
        state.pauses.append(pauses[-1])
        state.copies = _decide_copies(study, generation)
        state.save(study.folder)
        _make_copies(study)
    return _result(study, pauses, generation)


def choose_copies(
    scores: list[float | None], failed: set[int], share: float, ranking: Ranking, draws: random.Random
) -> dict[int, int]:
    """Return whom each weak member copies. A failed member is always weak, and none copies one that is no better."""
    scored = {member: ranking.sign * score for member, score in enumerate(scores) if score is not None}
    order, count = sorted(scored, key=scored.__getitem__, reverse=True), math.ceil(share * len(scores) - 1e-9)
    strong = order[: min(count, len(scores) // 2)]
    weak = [*sorted(failed), *order[len(strong) :][::-1]][: max(count, len(failed))] if strong else []
    copies = {member: draws.choice(strong) for member in weak}
    return {member: source for member, source in copies.items() if scored.get(member, -math.inf) < scored[source]}


def _folder(study: Study, member: int) -> RunFolder:
    return study.run_folder(member_place(member))


def _is_beyond(study: Study, member: int, steps: int) -> bool:
    """Return whether the member's newest checkpoint is of a later step."""
    newest = newest_checkpoint(_folder(study, member).checkpoints, only="policy")
    return newest is not None and (newest.read("policy")["steps"]["last"] or 0) > steps


def _train_generation(study: Study, after: int, until: int) -> _Generation:
    """Train all members from the pause at step `after`, and score them."""
    first, pause_at = [each["values"] for each in study.state.trials], until if until < study.run.steps else math.inf
    jobs = [study.job(n, study.run.seed + n, values, member_place(n), pause_at) for n, values in enumerate(first)]
    if all(map(study.failure, jobs)):  # that ended the last command, and its cause may have been mended since
        for job in jobs:
            study.run_folder(job.place).clear_failure()
    generation = _Generation(until, members := [], {}, set(), study.ranking)
    for number, score in enumerate(study.train(jobs, after)):
        folder = _folder(study, number)
        copied = [each.after for each in read_changes(folder) if each.copied and each.steps <= after]
        members.append(member := {"values": copied[-1] if copied else first[number], "score": None})
        if isinstance(score, TroupeError):
            member["failure"] = str(score)
            generation.untouchable |= {number} if isinstance(score, ChangedRunError) else set()
        elif row := next(read_rows(folder.metrics_file, until - 1), None):
            member["score"], generation.steps[number] = score, row["steps"]
        else:
            member["failure"] = f"a callback has stopped it before step {until:,}."
    if not generation.steps:
        raise TroupeError(f"every member of the population has failed. The first: {members[0]['failure']}")
    if (reached := generation.reached) < study.run.steps:
        generation.untouchable |= {number for number in range(len(jobs)) if _is_beyond(study, number, reached)}
    _rank_by_matches(study, generation)
    scores = " ".join("-" if each["score"] is None else f"{each['score']:.4g}" for each in members)
    study.say(f"Step {reached:,}: {generation.ranking.title} {scores}")
    return generation


def _rank_by_matches(study: Study, generation: _Generation) -> None:
    """In a zero-sum game, score the members by matches, and keep those scores in their folders."""
    members, until = generation.members, generation.until
    numbers = [n for n in generation.steps if members[n]["score"] is not None and n not in generation.untouchable]
    returns, folders = [members[n]["score"] for n in numbers], {n: _folder(study, n) for n in numbers}
    if not numbers or not study.matches.are_needed(returns, list(folders.values())):
        return
    kept = {number: read_scores(folder, AGAINST_MEMBERS) for number, folder in folders.items()}
    scores = {number: each[until] for number, each in kept.items() if until in each}
    if len(scores) < len(numbers):
        players = {number: [Player(folder.path, generation.steps[number])] for number, folder in folders.items()}
        scores = {number: each[0] for number, each in study.matches.league(players, returns[0])[0].items()}
        if not scores and any(kept.values()):  # earlier matches had winners, so the game is not a cooperative one
            scores = dict.fromkeys(numbers, returns[0])
        for number, score in scores.items():
            write_score(folders[number], AGAINST_MEMBERS, until, score)
    if scores:
        generation.ranking = dataclasses.replace(study.ranking, by_matches=True)
        for number, member in enumerate(members):
            member["score"] = scores.get(number)


def _decide_copies(study: Study, generation: _Generation) -> list[dict[str, Any]]:
    members, draws = generation.members, random.Random(f"{study.run.seed} {generation.until}")
    failed = {number for number, member in enumerate(members) if "failure" in member} - generation.untouchable
    scores = [None if number in generation.untouchable else member["score"] for number, member in enumerate(members)]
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
    """Make the copies that were chosen at the last pause. A first Ctrl-C waits for them."""
    if not (copies := study.state.copies):
        return
    with Interrupts() as interrupts, interrupts.deferred(), interrupts.patient():
        for copy in copies:
            weak, strong = copy["member"], copy["source"]
            # After a kill, the user may have resumed either of them.
            if not any(_is_beyond(study, number, study.state.pauses[-1][1]) for number in (weak, strong)):
                source, target = _folder(study, strong), _folder(study, weak)
                copy_member(source, target, study.run.seed + weak, copy["before"], copy["after"], copy["replaced"])
                study.say(f"  member {weak} copies {strong}, with {describe_hyperparameters(copy['after'])}")
        copies.clear()
        study.state.save(study.folder)
    if interrupts.received:
        raise Interrupted(interrupts.received, "the same command goes on from where each member was saved.")


def _read_history(study: Study, number: int, pauses: list[list[int]]) -> list[MemberRecord]:
    """Read from a member's folder how it stood at each of the pauses."""
    folder, values = _folder(study, number), study.state.trials[number]["values"]
    rows, changes = list(read_rows(folder.metrics_file)), read_changes(folder)
    logged, in_matches = [row["steps"] for row in rows], read_scores(folder, AGAINST_MEMBERS)
    copies, resumed = [each for each in changes if each.copied], [each for each in changes if each.by == "resume"]
    history, after = list[MemberRecord](), -1
    for until, steps in pauses:
        history.append(member := {"values": values, "score": None})
        if copies and copies[0].steps <= steps:
            values = (copy := copies.pop(0)).after
            member |= {**(copy.replaced or {}), "copies": int(str(copy.copied).removeprefix("member-")), "next": values}
        elif resumed and resumed[0].steps < until:
            member["failure"] = f"it was resumed with other settings at step {resumed[0].steps:,}."
        elif not logged or logged[-1] < until:
            member["failure"] = folder.read_failure() or f"it has not reached step {until:,}."
        else:
            try:
                since = rows[bisect.bisect_right(logged, after) :]
                member["score"] = in_matches.get(until, study.ranking.score(since, after, until))
            except TroupeError as error:
                member["failure"] = str(error)
        after = steps
    return history


def _result(study: Study, pauses: list[list[int]], last: _Generation) -> PopulationResult:
    members, ranking = last.members, last.ranking
    histories = [[*_read_history(study, number, pauses), member] for number, member in enumerate(members)]
    generations: list[dict[str, Any]] = [
        {"until": until, "steps": steps, "members": [each[index] for each in histories]}
        for index, (until, steps) in enumerate([*pauses, [last.until, last.reached]])
    ]
    line = [best := (order := ranking.order(members))[0]]  # for each generation, the member that the best descends from
    for generation in reversed(generations[:-1]):
        line.insert(0, generation["members"][line[0]].get("copies", line[0]))
    schedule: list[dict[str, Any]] = []
    values_until: dict[float, dict[str, Any]] = {}
    for index, (member, (until, steps)) in enumerate(zip(line, [[0, 0], *pauses], strict=False)):
        values = histories[member][index]["values"]
        if not schedule or (member, values) != (schedule[-1]["member"], schedule[-1]["values"]):
            values_until |= {until: schedule[-1]["values"]} if schedule else {}
            schedule.append({"steps": steps, "member": member, "values": values})
    study.report(SCHEDULE, member_place(best), schedule=schedule)
    write_atomically(study.folder.handle / "lineage.png", draw_lineage(generations, line, ranking, study.space))
    study.report(RESULTS, member_place(best), steps=last.steps[best], generations=generations)
    leaders = [number for number in order[:RIVALS] if ranking.by_matches and members[number]["score"] is not None]
    rivals = [Player(_folder(study, number).path, last.steps[number]) for number in leaders]
    values_until[math.inf] = schedule[-1]["values"]
    rerun = study.rerun(member_place(best), values_until, rivals) if study.options.rerun else []
    folder = _folder(study, best).path
    if rivals:
        again = study.matches.score(rivals[0], rivals[1:] or rivals, _LAST_EPISODES)
    else:
        again = evaluate(as_it_ended(folder, last.steps[best]), episodes=_LAST_EPISODES).mean_return
    picture = folder.with_name("lineage.png")
    return PopulationResult(folder, again, schedule, rerun, members, picture, ranking, generations)
