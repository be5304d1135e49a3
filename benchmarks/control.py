"""What idle actors cost the server and the learner: `python benchmarks/control.py [ACTORS]`.

Each stand-in is a real actor's link, which reports and follows the run. It also asks for parameters as often as a
busy actor may, but writes no items. They are threads of this process, and the roles are `troupe replay` and `learner`.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
import threading
import time

import numpy as np
import psutil
from console import run_main
from processes import TROUPE

from troupe.actors.variables import RemoteVariables
from troupe.cluster.link import Link
from troupe.configs.layers import load_config
from troupe.replay.reverb import messages
from troupe.runtime.interrupts import Interrupts
from troupe.runtime.processes import end_child, start_child

SECONDS = 15


def fetch_parameters(link: Link, stopped: threading.Event) -> None:
    variables, run = RemoteVariables(link.client, messages.PARAMETERS), load_config(link.description["config"], "")[0]
    while not stopped.wait(run.seconds_between_fetches):
        variables.snapshot()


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
        stopped = threading.Event()
        for index in range(actors):
            link = closing.enter_context(contextlib.closing(Link([address], None, str(index), 600, Interrupts())))
            threading.Thread(target=fetch_parameters, args=(link, stopped), daemon=True).start()
        closing.callback(time.sleep, 1)
        closing.callback(stopped.set)
        time.sleep(SECONDS)  # the learner compiles
        before = [cpu_seconds(role.pid) for role in (server, learner)]
        time.sleep(SECONDS)
        shares = np.subtract([cpu_seconds(role.pid) for role in (server, learner)], before) / SECONDS
        print(f"{actors} idle actors take {shares[0]:.2f} of a core on the server, and {shares[1]:.2f} on the learner")


if __name__ == "__main__":
    run_main(main)
