"""Change Reverb's checkpoints before a server starts from one. This runs in the server's environment."""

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

_ITEMS_DEALT_TOGETHER = 256  # neighbours share frames


def deal(sources: list[Path], shard: int, shards: int, capacities: dict[str, int], root: Path) -> None:
    """Write a checkpoint with this shard's part of the items that another number of shards have saved."""
    saved = [max(done).parent for source in sources if (done := list(source.glob("*/DONE")))]
    if not saved:
        return
    by_table = collections.defaultdict(list)
    for item in _read(saved, "items", schema_pb2.PrioritizedItem):
        by_table[item.table].append((item.inserted_at.ToNanoseconds(), item.SerializeToString()))
    own = {
        name: _part([item for _, item in sorted(items)], shard, shards)[-capacities[name] :]
        for name, items in by_table.items()
        if name in capacities
    }
    tables = {each.table_name: each for each in _read(saved, "tables", checkpoint_pb2.PriorityTableCheckpoint)}
    for name, table in tables.items():
        limiter = table.rate_limiter
        limiter.insert_count, limiter.sample_count, limiter.delete_count = len(own.get(name, ())), 0, 0
    items = [item for part in own.values() for item in part]
    columns = (each for item in items for each in schema_pb2.PrioritizedItem.FromString(item).flat_trajectory.columns)
    needed = {piece.chunk_key for column in columns for piece in column.chunk_slices}

    (folder := root / "0").mkdir(exist_ok=True)
    _write(folder / "tables.tfrecord", (table.SerializeToString() for table in tables.values()))
    _write(folder / "items.tfrecord", items)
    chunks = _read(saved, "chunks", schema_pb2.ChunkData)
    _write(folder / "chunks.tfrecord", (each.SerializeToString() for each in chunks if _take(needed, each.chunk_key)))
    (folder / "DONE").touch()


def replace_settings(root: Path, tables: dict[str, reverb.Table]) -> None:
    """A checkpoint brings back its own sizes and rate limiters, which a run with other actors could deadlock on."""
    for done in root.glob("*/DONE"):
        # The others are markers of the server that saved, and hold no items.
        kept = [
            saved
            for saved in _read([done.parent], "tables", checkpoint_pb2.PriorityTableCheckpoint)
            if saved.table_name in tables
        ]
        for saved in kept:
            limiter, wanted = saved.rate_limiter, tables[saved.table_name].info
            for field in ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample"):
                setattr(limiter, field, getattr(wanted.rate_limiter_info, field))
            if not saved.max_times_sampled:  # start level: no samples owed, none taken ahead
                surplus = max(limiter.insert_count - limiter.min_size_to_sample, 0)
                limiter.sample_count = int(surplus * limiter.samples_per_insert)
            saved.max_size = max(wanted.max_size, limiter.insert_count - limiter.delete_count)
            if wanted.signature:
                saved.signature.CopyFrom(nested_structure_coder.encode_structure(wanted.signature))
        _write(done.with_name("tables.new"), [saved.SerializeToString() for saved in kept])
        os.replace(done.with_name("tables.new"), done.with_name("tables.tfrecord"))


def _part(items: list[bytes], shard: int, shards: int) -> list[bytes]:
    """Runs of items go to each shard in turn, so that all get as many, of every age."""
    runs = shards * max(len(items) // (shards * _ITEMS_DEALT_TOGETHER), 1)
    return [item for place, item in enumerate(items) if place * runs // len(items) % shards == shard]


def _take(keys: set[int], key: int) -> bool:
    was_there = key in keys
    keys.discard(key)
    return was_there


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
