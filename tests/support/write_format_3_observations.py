"""Write runs whose inputs 0.2.0 read otherwise. Run it with that release, in tests/data/format-3-observations."""

import numpy as np
from write_samples import leave_out_this_machine, write_run

RUNS = {
    "ppo-critic-group": {"env": "simulators:WithACriticGroup"},  # its policy reads the key `critic`
    "dqn-stack": {"env": "pure_toys:Film", "image_torso": "flatten", "hidden_sizes": [2]},  # with an undeclared stack
    "iql-ogbench": {"env": None, "dataset": "ogbench.npz"},  # whose `masks` were not read
}

if __name__ == "__main__":
    time = np.arange(32, dtype=np.float32)
    steps = {"observations": time[:, None], "next_observations": time[:, None] + 1, "actions": np.sin(time)[:, None]}
    np.savez("ogbench.npz", **steps, rewards=time * 0, terminals=time % 8 == 7, masks=time % 8 != 2)
    for name, changes in RUNS.items():
        write_run(name, changes)
    leave_out_this_machine()
