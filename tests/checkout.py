"""Make a bare checkout importable, for the tests and for the processes that they start.

A GPU machine may have no network, and no ddpkit installed. `make gpu-wheels` fills .wheels beforehand.
"""

import atexit
import importlib.metadata
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"


def is_installed(package):
    return any(importlib.metadata.distributions(name=package))


def add_to_path(folder):
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


def unpack_missing_wheels():
    missing = [wheel for wheel in WHEELS.glob("*.whl") if not is_installed(wheel.name.partition("-")[0])]
    if not missing:
        return
    folder = tempfile.mkdtemp(prefix="ddpkit-wheels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for wheel in missing:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    add_to_path(folder)


unpack_missing_wheels()
if not is_installed("ddpkit"):
    add_to_path(ROOT)
