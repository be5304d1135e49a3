"""Which features work with which ways of running, and a few runs that between them try every such pair.

Run this file to print the tables of docs/reference/features.md.

A run is a set of the names below. General pairwise generators treat all runs as equally dear, and one on Ray takes ten
times as long as one in a single process. So the runs are chosen here, by the most new pairs for each second.
"""

import itertools
import random

LOOPS = {
    "host": "host",
    "threads": "threads",
    "compiled": "compiled",
    "dataset": "dataset",
    "actors": "actors",
    "ray": "Ray",
}
REPLAYS = {"memory": "memory", "reverb": "Reverb", "shards": "shards"}
SWEEPS = {"alone": "one run", "processes": "sweep", "vectorised": "vectorised sweep"}
EXPORTS = {"to_jax": "JAX export", "to_onnx": "ONNX export"}
WAYS = LOOPS | REPLAYS | SWEEPS | EXPORTS

KINDS = {
    "off_policy": "DQN, DDPG, TD3, SAC, CrossQ, SimbaV2, XQC, D4PG, MPO",
    "r2d2": "R2D2",
    "on_policy": "PPO, PQN, IMPALA, V-MPO",
    "offline": "BC, CRR, IQL, CQL, TD3+BC",
}
OPTIONS = {
    "continuous": "continuous actions",
    "masks": "[action masks](environments.md#action-masks)",
    "nested": "`Dict` observations",
    "images": "images",
    "in_jax": "an [environment in JAX](jax-environments.md)",
    "info": "`--info`",
    "workers": "`--env-workers`",
    "core": "a recurrent `--core`",
    "network": "your own `--network`",
    "loss": "your own [`--loss`](../tutorials/3-your-own-loss.md)",
    "raw": "`--no-normalize-observations`",
    "prioritised": "`--prioritized`",
    "hindsight": "[`--hindsight`](../guides/sparse-rewards.md)",
    "demonstrations": "[`--demonstrations`](../guides/sparse-rewards.md)",
    "warm": "[`--init-from`](warm-starts.md)",
    "lag": "[`--policy-lag`](accelerators.md#acting-beside-learning)",
    "callbacks": "`--callbacks`",
    "evaluation": "`--eval-every`",
    "devices": "`--devices`",
    "learners": "`--learners`",
    "resume": "`troupe resume`",
}
FEATURES = KINDS | OPTIONS

_REPLAYED = {"prioritised", "hindsight", "demonstrations"}
# Each agent's kind, and what it has of the features that only some have.
AGENTS = {
    "dqn": {"off_policy", "discrete", *_REPLAYED},
    **{name: {"off_policy", "discrete", "continuous", *_REPLAYED} for name in ("sac", "mpo")},
    **{name: {"off_policy", "continuous", *_REPLAYED} for name in ("ddpg", "td3", "crossq", "simba", "xqc", "d4pg")},
    "r2d2": {"r2d2", "discrete", "core", "prioritised"},
    "ppo": {"on_policy", "discrete", "continuous", "core", "lag"},
    **{name: {"on_policy", "discrete", "continuous", "core"} for name in ("impala", "vmpo")},
    "pqn": {"on_policy", "discrete", "lag"},
    **{name: {"offline", "discrete", "continuous"} for name in ("crr", "iql", "cql")},
    "bc": {"offline", "discrete", "continuous", "core"},
    "td3bc": {"offline", "continuous"},
}
_OF_SOME_AGENTS = set().union(*AGENTS.values())


def _pairs(names, others, value):
    return dict.fromkeys(map(frozenset, itertools.product(names.split(), others.split())), value)


# With the words that the refusal must hold.
REFUSED = {
    **_pairs("offline", "host threads compiled actors ray", "--dataset"),
    **_pairs("on_policy lag info hindsight demonstrations", "dataset", "dataset"),
    **_pairs("learners", "host compiled dataset", "actors"),
    **_pairs("learners", "threads memory", "`memory` replay"),
    **_pairs("ray", "memory", "`memory` replay"),
    **_pairs("lag", "compiled actors ray vectorised", "policy_lag"),
    **_pairs("workers", "compiled", "workers"),
    **_pairs("host threads actors ray reverb shards", "vectorised", "--vectorize"),
    **_pairs("workers devices learners", "vectorised", "--vectorize"),
}
# With one of these, an environment in JAX is stepped by the host loop.
NEED_THE_HOST = {"reverb", "shards"}
# Features that exclude each other, whatever the way of running.
_APART = (
    _pairs("masks", "continuous", None) | _pairs("info", "demonstrations", None) | _pairs("workers", "in_jax", None)
)
_APART |= _pairs("compiled", " ".join(NEED_THE_HOST), None)
# Where replay is decides whether `--actors` are threads or processes.
_BECOMES = _pairs("actors", "memory", "threads") | _pairs("threads", "reverb shards", "actors")
_APART |= _BECOMES
_EXCLUDED = REFUSED | _APART
_EXCLUDES = {
    name: {other for other in FEATURES | WAYS if frozenset((name, other)) in _EXCLUDED} for name in FEATURES | WAYS
}

_AXES = (LOOPS, REPLAYS, SWEEPS, EXPORTS)
PAIRS = [frozenset(pair) for pair in itertools.product(FEATURES, WAYS)]
PAIRS += [frozenset(pair) for axes in itertools.combinations(_AXES, 2) for pair in itertools.product(*axes)]

# These start the dearest processes twice over, and are tried on request.
SLOW = _pairs("ray", "processes resume learners shards", None) | _pairs("learners shards", "processes", None)
# Rough seconds of CPU time.
_TO_START = {
    "actors": 6,
    "ray": 20,
    "reverb": 4,
    "shards": 8,
    "learners": 15,
    "workers": 1,
    "compiled": 2,
    "threads": 2,
}
_ONCE = {"to_jax": 1, "to_onnx": 2, "warm": 3, "demonstrations": 2, "dataset": 2, "processes": 8}


def pairs_in(run):
    return set(map(frozenset, itertools.combinations(run, 2)))


def suits(agent, run):
    return (run | ({"discrete"} if "continuous" not in run else set())) & _OF_SOME_AGENTS <= AGENTS[agent]


def _tried_by(run):
    causes = run & NEED_THE_HOST if {"host", "in_jax"} <= run else ()
    return pairs_in(run) | {frozenset(("compiled", cause)) for cause in causes}


def _seconds(run):
    starts = 1 + ("processes" in run) + ("resume" in run)
    return starts * (3 + sum(_TO_START.get(name, 0) for name in run)) + sum(_ONCE.get(name, 0) for name in run)


def _should_train(agent, run):
    if not suits(agent, run) or any(_EXCLUDES[name] & run for name in run):
        return False
    return not {"host", "in_jax"} <= run or bool(run & NEED_THE_HOST)


def _runs_that_try(pair, left, draw):
    """Each takes along the features that try a pair that is left, for less than a run of their own would take."""
    if "compiled" in pair and pair & NEED_THE_HOST:
        pair = pair - {"compiled"} | {"host", "in_jax"}
    for agent, *ways in itertools.product(AGENTS, *(sorted(pair & axis.keys()) or axis for axis in _AXES[:3])):
        run = {*pair, *ways, *AGENTS[agent] & KINDS.keys()}
        run |= {"in_jax"} if "compiled" in run else set()
        run |= {"continuous"} if "discrete" not in AGENTS[agent] else {"core"} if agent == "r2d2" else set()
        if _should_train(agent, run):
            others = draw.sample([*OPTIONS, *EXPORTS], len(OPTIONS) + len(EXPORTS))
            gains = {name: max(left.get(frozenset((name, other)), 0) for other in run) for name in others}
            for name in sorted(others, key=gains.get, reverse=True):
                more = run | {name}
                if gains[name] > _seconds(more) - _seconds(run) and _should_train(agent, more):
                    run = more if is_slow(more) == is_slow(run) else run
            yield agent, frozenset(run)


def is_slow(run):
    return bool(pairs_in(run) & SLOW.keys())


def covering_runs(seed):
    """Each is an agent and a set of names. The dearest pairs go first, and take cheap ones along."""
    draw, chosen = random.Random(seed), []

    def worth(candidate):
        agent, run = candidate
        return sum(left.get(pair, 0) for pair in _tried_by(run)) / _seconds(run) * (1 if agent in dict(chosen) else 2)

    for slow in (False, True):
        left = {pair: _seconds(pair) for pair in PAIRS if pair not in REFUSED | _BECOMES and (pair in SLOW) == slow}
        while left:
            pair = max(left, key=left.get)
            candidates = [
                (agent, run)
                for agent, run in _runs_that_try(pair, left, draw)
                if pair in _tried_by(run) and is_slow(run) == slow
            ]
            assert candidates, f"no run can try {sorted(pair)}, so the table must say that it is refused"
            chosen.append(best := max(candidates, key=worth))
            for tried in _tried_by(best[1]):
                left.pop(tried, None)
        for agent in sorted(AGENTS.keys() - dict(chosen).keys()):  # It takes the cheapest run that suits it.
            chosen.append((agent, min((run for _, run in chosen if suits(agent, run)), key=_seconds)))
    return chosen


def _table(rows, columns):
    def cell(pair):
        if "compiled" in pair and pair & NEED_THE_HOST:
            return "host"
        if pair in _BECOMES:
            return _BECOMES[pair]
        return "" if pair not in PAIRS else "refused" if pair in REFUSED else "✓"

    lines = [["", *columns.values()], ["---"] * (len(columns) + 1)]
    lines += [[title, *(cell(frozenset((row, column))) for column in columns)] for row, title in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables():
    return _table(FEATURES, WAYS), _table(LOOPS | REPLAYS | SWEEPS, REPLAYS | SWEEPS | EXPORTS)


if __name__ == "__main__":
    print(*tables(), sep="\n")
