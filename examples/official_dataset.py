"""Read a live run's items with Reverb's own dataset: `python official_dataset.py HOST:PORT`.

It needs `dm-reverb[tensorflow]`, and nothing of Troupe's. What it samples counts against the run's pace, and a queue
gives each item only once. Reverb's client has no TLS, so the run must have no key.
"""

import json
import sys

import numpy as np
import reverb


def arrays_of(layout: dict, row: np.ndarray, *columns: np.ndarray) -> dict[str, np.ndarray]:
    """The row holds every small array. For an image it holds the places of its frames among the other columns."""
    fields = row.view(np.dtype([(name, kind, tuple(shape)) for name, kind, shape in layout["fields"]]))[0]
    arrays = {name: fields[name] for name in fields.dtype.names}
    frames = [frame for column in columns for frame in column]
    for name, shape in layout["images"].items():
        arrays[name] = np.stack([frames[place] for place in arrays[name]]).reshape(shape)
    return arrays


def read(address: str, count: int) -> list[dict[str, np.ndarray]]:
    signature = reverb.Client(address).server_info(timeout=20)["items"].signature
    layout = json.loads(signature[0].name)
    dataset = reverb.TrajectoryDataset.from_table_signature(
        address, "items", max_in_flight_samples_per_worker=1, rate_limiter_timeout_ms=20_000, max_samples=count
    )
    return [arrays_of(layout, *(column.numpy() for column in sample.data)) for sample in dataset]


if __name__ == "__main__":
    for name, array in read(sys.argv[1], 1)[0].items():
        print(name, array.dtype, array.shape, f"mean {array.mean():.4g}")
