"""Reads checkpoints of format 1, which kept their arrays in Orbax folders, and replay beside the learner's state."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ...replay.packing import Packer
from ...replay.reverb.hosts import SAVED_FOLDER
from ...replay.saved import record_type
from ...replay.table_specs import MAIN
from ...replay.tables import Table
from ...runtime.archives import Archive, write_tree, writing

CONVERTING = ".converting-"


def read_part(archive: Archive, name: str) -> Any:
    """Return the part as format 2 has it. `training` also has its `replay`, for `restore_table`."""
    import tensorstore

    # Orbax took the path for a pattern when it merged this store into the one above, so that one may be empty.
    store = {"driver": "file", "path": os.path.join(archive.path.absolute(), name, "ocdbt.process_0", "")}

    def array(key: str) -> np.ndarray:
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": store, "path": key}}
        return tensorstore.open(spec, read=True).result().read().result()

    tree = archive.read_around(name, array)
    return _training(tree) if name == "training" else tree


def _training(old: dict[str, Any]) -> dict[str, Any]:
    counters = dict(old["counters"])
    inserted, sampled, owed_steps = old.get("pace", (None, 0, 0))
    counts = {"inserted": inserted, "sampled": sampled, "env_steps": counters["env_steps"]}
    counts["max_priority"] = counters.pop("max_priority")
    loop = None
    if actor := old.get("actor"):
        writer = {"adders": {MAIN: actor["adder"]}, "items": [], "unreported": 0}
        rest = {"writer": writer, "snapshot": old["snapshot"], "env_steps": counters["env_steps"], "observed": None}
        loop = {
            "environment": actor["environment"],
            "actor": {name: actor[name] for name in ("policy_state", "policy_calls", "first")} | rest,
            "seeded_at": old["seeded_at"],
            "owed_steps": owed_steps,
        }
    replay = old["replay"] and old["replay"] | {"counts": counts}
    learner = old["learner"] | {"waiting": [], "scheduled_steps": counters["env_steps"]}
    callbacks: dict[str, Any] = {"memory": {}, "calls": []}
    return {"counters": counters, "learner": learner, "loop": loop, "callbacks": callbacks, "replay": replay}


def restore_table(table: Table, replay: dict[str, Any], checkpoint: Path, run_id: str | None) -> None:
    """Write a checkpoint's replay as `Table.save` would have, and restore the table from that. It empties `replay`."""
    with tempfile.TemporaryDirectory(dir=checkpoint.parent, prefix=CONVERTING) as folder:
        _write_table(replay, checkpoint, run_id, table.packer, Path(folder, "replay"))
        replay.clear()  # it is as large as the table itself
        table.restore(Path(folder, "replay"))


def _write_table(replay: dict[str, Any], checkpoint: Path, run_id: str | None, packer: Packer, to: Path) -> None:
    state = {"item": packer.describe(), "counts": {MAIN: replay["counts"]}, "back_end": replay["back_end"]}
    state |= {"id": run_id, "made_by": None}
    with writing(to, "table") as folder:
        if replay["back_end"] == "reverb":
            shutil.copytree(checkpoint / SAVED_FOLDER, folder / SAVED_FOLDER)
        elif replay["back_end"] == "memory":
            records = np.empty(len(replay["rows"]), record_type(packer))
            records["row"], records["frames"] = replay["rows"], replay["frame_index"]
            records["weight"] = 1.0 if replay["weights"] is None else replay["weights"]
            records.tofile(folder / "items-0.rows")
            replay["frame_data"].tofile(folder / "items-0.frames")
            state["rings"] = [{name: replay[name] for name in ("random", "oldest", "frame_sizes")}]
        write_tree(folder, "table", state)
