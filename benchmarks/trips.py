"""Count the trips between two hosts that an update waits for: `python benchmarks/trips.py`. It needs root.

The hosts are network namespaces, and every packet between them is held back for 20 ms. Each has one learner, which
makes updates on batches of zeros, with networks so small that computing takes no time.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from console import print_table, run_main

SUPPORT = Path(__file__).parents[1] / "tests" / "support"
RUNS = {
    "DQN": {"agent": "dqn", "env": "MountainCar-v0"},
    "DQN, on raw values": {"agent": "dqn", "env": "MountainCar-v0", "normalize_observations": False}
    | {"normalize_rewards": False},
    "TD3": {"agent": "td3", "env": "Pendulum-v1"},
    "SAC": {"agent": "sac", "env": "Pendulum-v1"},
    "PPO": {"agent": "ppo", "env": "MountainCar-v0"},
    "IMPALA": {"agent": "impala", "env": "MountainCar-v0"},
}
DELAY = 0.02


def learn(index: int, coordinator: str, own_host: str) -> None:
    """Prints the seconds of each agent's update."""
    import jax
    import numpy as np

    from troupe.agents.building.plan import plan_run
    from troupe.configs.layers import Layer, settle
    from troupe.learners.peers import Peers
    from troupe.runtime.xla.joining import join_processes

    join_processes(coordinator, own_host, 2, index, devices=1, own_accelerators=None)
    peers, seconds = Peers(), {}
    peers.count, peers.index = 2, index
    for name, settings in RUNS.items():
        plan = plan_run(*settle(settings["agent"], [Layer(settings | {"hidden_sizes": [16]})]), peers=peers)
        step, shape = plan.step, (plan.step.schedule.batches_per_call, plan.step.items_per_batch)
        items = jax.tree.map(lambda leaf, shape=shape: np.zeros((*shape, *leaf.shape), leaf.dtype), plan.tables.blank)
        inputs = step.devices.replicate(step.initial_state([0])), step.batches(items, None, 0.0, [0])
        jax.block_until_ready(step.compile()(*inputs))
        started = time.monotonic()
        jax.block_until_ready(step.compile()(*inputs))
        seconds[name] = (time.monotonic() - started) / step.updates_per_call
    print(json.dumps(seconds), flush=True)
    time.sleep(1)  # so that the other learner has finished too
    os._exit(0)


def main() -> None:
    sys.path.append(str(SUPPORT))
    os.environ["PYTHONPATH"] = str(SUPPORT)
    from namespaces import hosts

    with hosts(2, DELAY) as pair:
        commands = [
            [*host.prefix, sys.executable, __file__, str(index), f"{pair[0].address}:7000", host.address]
            for index, host in enumerate(pair)
        ]
        follower = subprocess.Popen(commands[1], stdout=subprocess.DEVNULL)
        try:
            output = subprocess.run(commands[0], stdout=subprocess.PIPE, check=True, timeout=600).stdout
        finally:
            follower.kill()
            follower.wait()
    seconds = json.loads(output.splitlines()[-1])
    print_table("agent | trips for an update", [[agent, f"{each / DELAY:.1f}"] for agent, each in seconds.items()])


if __name__ == "__main__":
    learn(int(sys.argv[1]), *sys.argv[2:]) if sys.argv[1:] else run_main(main)
