"""Tells whether this process is the kernel of a Jupyter notebook."""

import sys


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
