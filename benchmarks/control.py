"""What idle actors cost the server and the learner: `python benchmarks/control.py [ACTORS]`.

Each stand-in is an actor's real connection, which reports and follows the run on a thread here. The other roles
are `troupe replay` and `troupe learner`. A busy actor also asks whether there are new parameters, which is timed apart.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Callable

import numpy as np
import psutil
from console import run_main
from processes import TROUPE

from troupe.actors.variables import RemoteVariables
from troupe.cluster.run_connection import RunConnection
from troupe.replay.reverb import messages
from troupe.runtime.interrupts import Interrupts
from troupe.runtime.processes import end_child, start_child

SECONDS, CHECKS = 15, 3000


def cores_used(pids: list[int], work: Callable[[], object]) -> np.ndarray:
    began, before = time.monotonic(), list(map(cpu_seconds, pids))
    work()
    return np.subtract(list(map(cpu_seconds, pids)), before) / (time.monotonic() - began)


def cpu_seconds(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("actors", nargs="?", type=int, default=256)
    actors = parser.parse_args().actors
    with contextlib.ExitStack() as closing:
        folder = closing.enter_context(tempfile.TemporaryDirectory())
        closing.callback(end_child, server := start_child([TROUPE, "replay", "--port", "0"], stdout=subprocess.PIPE))
        address = re.findall(r"[\d.]+:\d+", server.stdout.readline().decode())[0]
        words = f"learner dqn --env CartPole-v1 --eval-every 0 --quiet --actors {actors} --replay {address} --out"
        closing.callback(end_child, learner := start_child([TROUPE, *words.split(), folder]))
        pids, connections = [server.pid, learner.pid], []
        for count in (1, actors):
            while len(connections) < count:
                connection = RunConnection([address], None, str(len(connections)), 600, Interrupts())
                connections.append(closing.enter_context(contextlib.closing(connection)))
            time.sleep(SECONDS / 2)  # the learner compiles
            on_server, on_learner = cores_used(pids, lambda: time.sleep(SECONDS))
            print(f"{count} idle: {on_server:.2f} of a core on the server, and {on_learner:.2f} on the learner")
        variables, before = RemoteVariables(connection.client, messages.PARAMETERS), cpu_seconds(server.pid)
        for _ in range(CHECKS):
            variables.snapshot()
        print(f"asking for new parameters: {1e6 * (cpu_seconds(server.pid) - before) / CHECKS:.0f} µs on the server")


if __name__ == "__main__":
    run_main(main)
