"""Write what checkpoints of format 4, and sweeps of format 3, add. Run it in tests/data/format-4."""

import json
from pathlib import Path

import samples
from kit import cue_dataset
from write_samples import leave_out_this_machine, write_run

from troupe.experiments import load_policy

RUNS = {"ppo-waiting": {"env": "awkward_games:Baker"}, "dqn-simulator": {"env": "simulators:Wheel"}, "xqc": {}}
RUNS |= {"cql": {"dataset": "cue.npz"}, "td3bc": {"dataset": "cue.npz"}, "dagger": {}}
RUNS["cql"] |= {"env_args": {"continuous": True}}

if __name__ == "__main__":
    cue_dataset(continuous=True, episodes=4)
    for name, changes in RUNS.items():
        write_run(name, changes)
    weights = {name: samples.weights(load_policy(f"runs/{name}")) for name in RUNS}
    Path("weights.json").write_text(json.dumps(weights, indent=1) + "\n")
    samples.pruned_sweep()
    samples.population(steps=64)
    samples.population(steps=96)  # growing keeps each member's first end
    leave_out_this_machine()
