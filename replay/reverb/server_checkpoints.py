"""Prepares the checkpoint that a server starts from. This runs in the server's environment.

Reverb has no public interface for its checkpoints, so this one file uses private modules of Reverb and TensorFlow.
"""

import collections
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import reverb
import tensorflow as tf
from reverb.cc import schema_pb2
from reverb.cc.checkpointing import checkpoint_pb2
from tensorflow.python.saved_model import nested_structure_coder

_ITEMS_DEALT_TOGETHER = 256  # neighbouring items share frames


def prepare_root(
    root: Path, saved: list[Path], shard: int, shards: int, tables: dict[str, reverb.Table], capacities: dict[str, int]
) -> bool:
    """Empties a server's root, and puts this shard's part of the `saved` shards there. Returns whether there was any.

    `capacities` has the tables whose items move to another number of shards.
    """
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    is_same_split = len(saved) == shards
    folders = [saved[shard]] if is_same_split else saved
    if not (newest := [max(done).parent for folder in folders if (done := list(folder.glob("*/DONE")))]):
        return False
    # Reverb keeps the entry of its root whose name sorts last, and "0" sorts before the next one that it saves.
    (checkpoint := root / "0").mkdir()
    settings = {each.table_name: each for each in _read(newest, "tables", checkpoint_pb2.PriorityTableCheckpoint)}
    if is_same_split:
        for name in ("items.tfrecord", "chunks.tfrecord"):
            _link_or_copy(newest[0] / name, checkpoint / name)
    else:
        counts = _deal(newest, shard, shards, capacities, checkpoint)
        for name, table in settings.items():
            limiter = table.rate_limiter
            limiter.insert_count, limiter.sample_count, limiter.delete_count = counts.get(name, 0), 0, 0
    # Any other saved table is a label of the server that saved it, and holds no items.
    kept = [_with_settings(table, tables[name].info) for name, table in settings.items() if name in tables]
    _write(checkpoint / "tables.tfrecord", kept)
    (checkpoint / "DONE").touch()
    return True


def _with_settings(saved: Any, wanted: Any) -> bytes:
    """A checkpoint brings back its own sizes and rate limiters, on which a run with other actors could deadlock."""
    limiter = saved.rate_limiter
    for field in ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample"):
        setattr(limiter, field, getattr(wanted.rate_limiter_info, field))
    if not saved.max_times_sampled:  # replay starts with no samples owed, and none taken ahead
        surplus = max(limiter.insert_count - limiter.min_size_to_sample, 0)
        limiter.sample_count = int(surplus * limiter.samples_per_insert)
    saved.max_size = max(wanted.max_size, limiter.insert_count - limiter.delete_count)
    if wanted.signature:
        saved.signature.CopyFrom(nested_structure_coder.encode_structure(wanted.signature))
    return saved.SerializeToString()


def _deal(saved: list[Path], shard: int, shards: int, capacities: dict[str, int], checkpoint: Path) -> dict[str, int]:
    """Write this shard's part of the items that another number of shards has saved. Return each table's count."""
    by_table = collections.defaultdict(list)
    for item in _read(saved, "items", schema_pb2.PrioritizedItem):
        by_table[item.table].append((item.inserted_at.ToNanoseconds(), item.SerializeToString()))
    own = {
        name: _part([item for _, item in sorted(items)], shard, shards)[-capacities[name] :]
        for name, items in by_table.items()
        if name in capacities
    }
    items = [item for part in own.values() for item in part]
    columns = (each for item in items for each in schema_pb2.PrioritizedItem.FromString(item).flat_trajectory.columns)
    needed = {piece.chunk_key for column in columns for piece in column.chunk_slices}
    _write(checkpoint / "items.tfrecord", items)
    chunks = (each for each in _read(saved, "chunks", schema_pb2.ChunkData) if _take(needed, each.chunk_key))
    _write(checkpoint / "chunks.tfrecord", (each.SerializeToString() for each in chunks))
    return {name: len(part) for name, part in own.items()}


def _part(items: list[bytes], shard: int, shards: int) -> list[bytes]:
    """Runs of items go to each shard in turn, so that all shards get as many, and of every age."""
    runs = shards * max(len(items) // (shards * _ITEMS_DEALT_TOGETHER), 1)
    return [item for place, item in enumerate(items) if place * runs // len(items) % shards == shard]


def _take(keys: set[int], key: int) -> bool:
    was_there = key in keys
    keys.discard(key)
    return was_there


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)


def _read(folders: list[Path], name: str, message: Any) -> Iterator[Any]:
    records = tf.data.TFRecordDataset([str(folder / f"{name}.tfrecord") for folder in folders], "ZLIB")
    for batch in records.batch(256).as_numpy_iterator():
        yield from map(message.FromString, batch)


def _write(path: Path, records: Iterable[bytes]) -> None:
    with tf.io.TFRecordWriter(str(path), tf.io.TFRecordOptions("ZLIB", compression_level=1)) as writer:
        for record in records:
            writer.write(record)
    if not shutil.disk_usage(path).free:  # TensorFlow ignores a failure to write the last block
        raise OSError(f"the disk under {path.absolute().parent} is full")
