"""Population-based training (Jaderberg et al., 2017), with truncation selection and perturbation.

Members train from one evaluation to the next: a generation. Then the worst take the state of the best, and perturb
their settings. Each decision is saved before it is carried out, so a kill changes nothing.
"""

import json
import math
import random
from typing import Any

from ...configs.numbers import describe_numbers
from ...runtime.errors import TroupeError
from ...runtime.files import write_atomically
from ..storage.logs import read_rows
from ..storage.sweep_file import FORMAT_VERSION, member_place
from .ranking import Ranking
from .results import PopulationResult, ranked
from .search_space import Values
from .study import Study

Generation = dict[str, Any]  # docs/populations.md lists its keys
_LAST_EPISODES = 100


def train_population(study: Study) -> PopulationResult:
    state, generations = study.state, study.state.generations
    if not state.trials:
        draws = study.space.spread(study.options.population or 0, random.Random(study.run.seed))
        state.trials.extend({"values": values, "returns": [], "score": None} for values in draws)
        state.save()
    for end in study.evaluations():
        last = generations[-1] if generations else None
        if last and end <= last["steps"]:  # also where one batch spans several evaluations
            continue
        if last:
            _replace_the_worst(study, last)
        generations.append(_train(study, last, end))
        state.save()
    return _result(study)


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


def _train(study: Study, last: Generation | None, end: int) -> Generation:
    first = [trial["values"] for trial in study.state.trials]
    members = [{"values": values, "score": None} for values in first]
    for member, before in zip(members, last["members"] if last else (), strict=False):
        member["values"] = before.get("next", before["values"])
        member |= {"failure": before["failure"]} if "failure" in before and "copies" not in before else {}
    numbers = [number for number, member in enumerate(members) if "failure" not in member]
    pause_at = end if end < study.run.steps else math.inf
    jobs = [study.job(n, study.run.seed + n, first[n], member_place(n), pause_at) for n in numbers]
    steps = 0
    for number, score in zip(numbers, study.carry_out(jobs, last["steps"] if last else -1), strict=True):
        rows = read_rows(study.run_folder(member_place(number)).metrics_file, last["steps"] if last else -1)
        reached = max((row["steps"] for row in rows), default=0)
        if isinstance(score, TroupeError):
            members[number]["failure"] = str(score)
        elif reached < end:
            members[number]["failure"] = f"a callback has stopped it, at step {reached:,}."
        else:
            members[number]["score"], steps = score, max(steps, reached)
    if not steps:
        raise TroupeError(f"every member of the population has failed. The first: {members[numbers[0]]['failure']}")
    scores = " ".join("-" if each["score"] is None else f"{each['score']:.4g}" for each in members)
    study.say(f"Step {steps:,}: {study.ranking.title} {scores}")
    return {"until": end, "steps": steps, "members": members}


def _replace_the_worst(study: Study, generation: Generation) -> None:
    from .copying import copy_member  # loads JAX

    members = generation["members"]
    if "stage" not in generation:
        draws = random.Random(f"{study.run.seed} {generation['until']}")
        failed = {number for number, member in enumerate(members) if "failure" in member}
        scores = [member["score"] for member in members]
        for weak, strong in choose_copies(scores, failed, study.options.replace_share, study.ranking, draws).items():
            members[weak] |= {"copies": strong, "next": study.space.perturb(members[strong]["values"], draws)}
        generation["stage"] = "chosen"
        study.state.save()
    if generation["stage"] == "chosen":
        for number, member in enumerate(members):
            if "copies" in member:
                source, target = (
                    study.run_folder(member_place(member["copies"])),
                    study.run_folder(member_place(number)),
                )
                copy_member(source, target, study.run.seed + number, member["values"], member["next"])
                study.say(f"  member {number} copies {member['copies']}, with {describe_numbers(member['next'])}")
        generation["stage"] = "copied"
        study.state.save()


def _ancestors(generations: list[Generation], member: int) -> list[int]:
    """For each generation, the member that trained what this one ends with."""
    line = [member]
    for generation in reversed(generations[:-1]):
        line.insert(0, generation["members"][line[0]].get("copies", line[0]))
    return line


def _result(study: Study) -> PopulationResult:
    from ..results.loading import evaluate
    from .lineage import draw_lineage

    generations = study.state.generations
    members = generations[-1]["members"]
    line = _ancestors(generations, best := ranked(members, study.ranking)[0])
    schedule: list[dict[str, Any]] = []
    ends: list[float] = []
    for before, generation, member in zip([None, *generations], generations, line, strict=False):
        values: Values = generation["members"][member]["values"]
        if not schedule or (member, values) != (schedule[-1]["member"], schedule[-1]["values"]):
            schedule.append({"steps": before["steps"] if before else 0, "member": member, "values": values})
            ends += [before["until"]] if before else []
    stored = {"format": FORMAT_VERSION, "best": member_place(best), "schedule": schedule}
    write_atomically(study.folder.handle / "schedule.json", json.dumps(stored, indent=1) + "\n")
    write_atomically(study.folder.handle / "lineage.png", draw_lineage(generations, line, study.ranking, study.space))
    segments = list(zip([*ends, math.inf], [each["values"] for each in schedule], strict=True))
    rerun = study.rerun(member_place(best), segments) if study.options.rerun else []
    folder = study.run_folder(member_place(best)).path
    again = evaluate(folder, episodes=_LAST_EPISODES).mean_return
    return PopulationResult(folder, again, schedule, rerun, members, folder.with_name("lineage.png"), study.ranking)
