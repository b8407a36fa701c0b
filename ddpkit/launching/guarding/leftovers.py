"""Telling a job's new files apart: caches, which may stay, and checkpoints, which a later run may load."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...records.events import Read, Step
from ...records.recording import Recording

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)
CACHES_AT_HOME = (".cache", ".triton", ".nv", "nltk_data", "Library/Caches")
CACHE_FOLDER = re.compile(r"/(__pycache__|torchinductor_[^/]*)(/|$)")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".metadata", ".npz", ".h5")
CHECKPOINT_NAME = re.compile(r"ckpt|checkpoint|snapshot|resume|latest|^last\b|state", re.IGNORECASE)
PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.*data\.pkl", re.DOTALL)  # the second is torch.save's
HEADER_BYTES = 512


def library_caches(project: Path) -> Callable[[str], bool]:
    """A test of whether a path is where libraries keep their downloads and compiled code."""
    folders = [Path.home() / name for name in CACHES_AT_HOME] + [Path(sys.prefix)]
    folders += [Path(os.environ[name]) for name in CACHE_VARIABLES if os.environ.get(name)]
    resolved = [folder.resolve() for folder in folders]
    prefixes = tuple(f"{folder}/" for folder in resolved if not project.is_relative_to(folder))
    return lambda path: f"{path}/".startswith(prefixes) or bool(CACHE_FOLDER.search(path))


def is_temporary(path: str, project: Path) -> bool:
    in_temporary_folder = Path(path).is_relative_to(Path(tempfile.gettempdir()).resolve())
    return in_temporary_folder and not Path(path).is_relative_to(project)


def first_step_time(recording: Recording) -> float | None:
    times = [step.time for process in recording.processes for step in process.all(Step)[:1]]
    return min(times, default=None)


def prepared_data(new_paths: list[str], changed_at: dict[str, float], recording: Recording) -> set[str]:
    """The new paths that the job built and read before its first step.

    A new folder counts as a whole, since a script that finds it will take it to be complete.
    """
    first_step = first_step_time(recording)
    if first_step is None:
        return set()
    reads = (read for process in recording.processes for read in process.all(Read))
    read_early = {os.path.realpath(read.path) for read in reads if read.time < first_step}

    def was_finished_early(path: str) -> bool:
        return max(changed_at[path], os.lstat(path).st_mtime) < first_step

    prepared: set[str] = set()
    for tree in trees(new_paths).values():
        if read_early.intersection(tree) and all(map(was_finished_early, tree)):
            prepared.update(tree)
    return prepared


def trees(paths: list[str]) -> dict[str, list[str]]:
    """Sorted paths, grouped under the outermost of them: {"out": ["out", "out/log"], "x.pt": ["x.pt"]}."""
    outermost: dict[str, str] = {}
    grouped: dict[str, list[str]] = {}
    for path in paths:
        outermost[path] = outermost.get(os.path.dirname(path), path)
        grouped.setdefault(outermost[path], []).append(path)
    return grouped


def checkpoints(new_paths: list[str], changed_at: dict[str, float], first_step: float | None) -> list[str]:
    """The files to move, or their whole folder where that is the checkpoint, as `checkpoint-500` is."""
    found = set()
    for path in filter(_is_checkpoint, new_paths):
        found.add(path)
        folder = os.path.dirname(path)
        is_new = folder in new_paths
        made_for_it = is_new and (first_step is None or changed_at.get(folder, 0) > first_step)
        is_numbered = re.search(r"\d", os.path.basename(folder))
        is_split = path.endswith((".distcp", ".safetensors"))  # these come with files that describe them
        if made_for_it and (is_numbered or is_split):
            found.add(folder)
    return sorted(path for path in found if found.isdisjoint(map(str, Path(path).parents)))


def _is_checkpoint(path: str) -> bool:
    name = os.path.basename(path)
    if os.path.isdir(path) and not os.path.islink(path):
        return False
    if name.endswith(CHECKPOINT_SUFFIXES) or CHECKPOINT_NAME.search(name):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return bool(PICKLE_START.match(file.read(HEADER_BYTES)))
