"""Write runs whose observations 0.2.0 read otherwise. Run it with that release, in tests/data/format-3-observations."""

from write_samples import leave_out_this_machine, write_run

RUNS = {
    "ppo-critic-group": {"env": "simulators:WithACriticGroup"},  # its policy reads the key `critic`
    "dqn-stack": {"env": "pure_toys:Film", "image_torso": "flatten", "hidden_sizes": [2]},  # with an undeclared stack
}

if __name__ == "__main__":
    for name, changes in RUNS.items():
        write_run(name, changes)
    leave_out_this_machine()
