"""Tells whether this process is the kernel of a Jupyter notebook."""

import sys


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def say(message: str) -> None:
    """Prints a line of progress. A notebook would show the standard error stream in red, as if something had failed."""
    print(message, file=sys.stdout if in_a_notebook() else sys.stderr, flush=True)
