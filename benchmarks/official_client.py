"""Insert and sample with Reverb's own client. replay.py runs this in the server's environment.

`official_client.py ADDRESS OBSERVATIONS.npy LENGTH BATCH_SIZE` prints the items inserted and sampled per second.
"""

import sys
import time

import numpy as np
import reverb
import tensorflow as tf


def main(address: str, observations: np.ndarray, length: int, batch_size: int) -> None:
    """A length of 1 makes transitions of five columns; sequences have four."""
    scalars = {"action": np.int32(1), "reward": np.float32(1), "discount": np.float32(1)}
    started, count = time.perf_counter(), 0
    with reverb.Client(address).trajectory_writer(num_keep_alive_refs=length + 1) as writer:
        for step, observation in enumerate(observations):
            writer.append({"observation": observation, **scalars})
            if step and step % length == 0:
                history = writer.history
                if length == 1:
                    item = {name: history[name][-2] for name in history}
                    item["next_observation"] = history["observation"][-1]
                else:
                    item = {name: history[name][-length - 1 :] for name in history}
                writer.create_item("items", 1.0, item)
                count += 1
        writer.flush()
        inserts = count / (time.perf_counter() - started)

    example = {"observation": observations[0], **scalars} | (
        {"next_observation": observations[0]} if length == 1 else {}
    )
    time_axis = [] if length == 1 else [length + 1]
    dataset = reverb.TrajectoryDataset(
        address,
        "items",
        dtypes={name: tf.as_dtype(value.dtype) for name, value in example.items()},
        shapes={name: tf.TensorShape([*time_axis, *value.shape]) for name, value in example.items()},
        max_in_flight_samples_per_worker=2 * batch_size,
    )
    batches = dataset.batch(batch_size).prefetch(1).as_numpy_iterator()
    next(batches)
    started, rounds = time.perf_counter(), count // batch_size
    for _ in range(rounds):
        next(batches)
    print(inserts, rounds * batch_size / (time.perf_counter() - started))


if __name__ == "__main__":
    main(sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
