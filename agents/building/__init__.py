"""The code that turns an agent and its settings into a plan, and the plan into replay, a learner and actors."""
