"""A type checker finds the installed package, and finds mistakes in a user's file by Troupe's types."""

import re
import subprocess
import sys
from pathlib import Path

USERS_FILE = """
import jax
from troupe.agents.td3 import TD3Config, TD3Networks
from troupe.experiments import train
from troupe.learners import Loss, LossInputs, Objective
from troupe.replay import Transition


def squared(error: jax.Array) -> jax.Array:
    return error * error


def loss(step: LossInputs[Transition], config: TD3Config, networks: TD3Networks) -> Loss:
    q = networks.critics(step.params["critic"], step.batch.observation, step.batch.action)
    step.batch.rewards  # attr-defined
    step.batch.reward.meen()  # attr-defined
    q.log_prob(0)  # attr-defined
    networks.critic  # attr-defined
    config.discount.upper()  # attr-defined
    Loss(q.mean(), metrics={"q": "high"})  # dict-item
    return Loss(squared(step.batch.reward - config.discount * q).mean(), {"q": q.mean()})


def one_argument(step: LossInputs[Transition]) -> Loss:
    return Loss(0.0)


Objective(loss, ["critic"])
Objective(one_argument, ["critic"])  # arg-type
TD3Config(policy_delay="two")  # arg-type
train("td3", "Pendulum-v1", steps=1000).eval_retrun  # attr-defined
"""


def test_mypy_finds_each_planted_mistake_outside_the_checkout_and_nothing_else():
    Path("mine.py").write_text(USERS_FILE)
    done = subprocess.run([sys.executable, "-m", "mypy", "mine.py"], capture_output=True, text=True, timeout=500)
    found = re.findall(r"(?m)^(\S+):(\d+): error: .*\[([\w-]+)\]$", done.stdout)
    lines = enumerate(USERS_FILE.splitlines(), 1)
    assert found == [("mine.py", str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
