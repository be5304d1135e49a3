"""What environments report in `info`."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def row_of(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """One environment's part of a batch's info. gymnasium marks with `_KEY` the rows that have `KEY`."""
    own: dict[str, Any] = {}
    for key, column in info.items():
        is_mark = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mark or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(column, Mapping):
            own[key] = row_of(column, row)
        elif isinstance(column, list | tuple) or np.ndim(column):
            own[key] = column[row] if row < len(column) else None
    return own
