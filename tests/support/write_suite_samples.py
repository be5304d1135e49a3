"""Write runs on tasks whose adapters have changed since. Run it with the release of format 3, in format-3-suites."""

import json
from pathlib import Path

import samples
from write_samples import leave_out_this_machine, write_run

from troupe.experiments import load_policy

SHORT = {"steps": 64, "log_every": 32, "eval_episodes": 0}
RUNS = {
    "dqn-hanabi": SHORT | {"env": "jaxmarl/hanabi", "env_args": {"num_colors": 2, "hand_size": 2}},
    "td3-hopper": SHORT | {"env": "jaxmarl/hopper_3x1"},
}

if __name__ == "__main__":
    for name, changes in RUNS.items():
        write_run(name, changes)
    weights = {name: samples.weights(load_policy(f"runs/{name}")) for name in RUNS}
    Path("weights.json").write_text(json.dumps(weights, indent=1) + "\n")
    leave_out_this_machine()
