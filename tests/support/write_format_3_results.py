"""Write what tests/data/format-3 lacks, as release 0.2.0 stores it. Run it in tests/data/format-3-results."""

import json
from pathlib import Path

import samples
from write_samples import RUNS, leave_out_this_machine, write_parts, write_run

from troupe.agents import build
from troupe.experiments import compare, export_policy, load_policy, record, save_run

CHANGES = {name: RUNS[name] for name in ("td3", "bc", "dqn-reverb", "sac-hindsight")}
CHANGES["dqn-threads"] = {"actors": 2, "replay": "memory"}

if __name__ == "__main__":
    for name, changes in CHANGES.items():
        write_run(name, changes)
        if name == "td3":
            record("runs/td3", "continuous.npz", episodes=10, random_fraction=0.5)
    write_parts()
    parts = build("dqn", "toys:Cue", hidden_sizes=[4])
    save_run(parts, parts.learner(parts.table()), "own-loop")
    for ending in ("jax", "onnx"):
        export_policy("runs/td3", f"td3.{ending}")
    Path("comparison.json").write_text(compare(["runs/dqn-reverb", "runs/dqn-threads"]).json())
    weights = {str(run): samples.weights(load_policy(run)) for run in ["own-loop", *sorted(Path("runs").iterdir())]}
    Path("weights.json").write_text(json.dumps(weights, indent=1) + "\n")
    leave_out_this_machine()
