"""What goes to a Ray cluster."""

import json
import subprocess
import sys
from pathlib import Path

JOIN = """
import json, os, pathlib, ray, lab.envs, single
from troupe.cluster.ray_connection import connect

def record(address, runtime_env, **_):
    for module in map(pathlib.Path, runtime_env["py_modules"]):
        files = [module] if module.is_file() else filter(pathlib.Path.is_file, module.rglob("*"))
        uploaded.extend(str(file.relative_to(module.parent)) for file in files)

uploaded, ray.init = [], record
connect("head:6379", 1)
print(json.dumps(sorted(uploaded)))
"""
IMPORTED = {
    "lab/__init__.py": "ENTRY_POINT = 'lab.registered:Maze'",
    "lab/envs.py": "def make():\n    from .late import walls\n    import later, numpy, not_installed",
    "lab/late/walls.py": "from .. import shared",
    "lab/registered.py": "",
    "lab/shared.py": "",
    "later.py": "",
    "single.py": "",
}


def test_only_imported_source_is_uploaded():
    beside = dict.fromkeys(["lab/.env", "lab/key", "lab/data.npz", "lab/passwords.py", "lab/late/notes.py"], "")
    for name, text in (IMPORTED | beside).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert json.loads(subprocess.check_output([sys.executable, "-c", JOIN], timeout=200)) == sorted(IMPORTED)
