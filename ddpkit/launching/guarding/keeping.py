"""Before a change is allowed: keep whatever it would destroy, or say why that cannot be done."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...probes.seccomp import Action
from . import leftovers, vaults
from .originals import Originals, read_ledger

# Devices, and the shared memory that processes talk through.
NOT_FILES = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|/dev/shm/(torch_|sem\.|nccl|psm_|__KMP|cuda)|[^/]")


class Unsafe(Exception):
    """An original cannot be kept. The message says which, and why."""


class Keeper:
    def __init__(self, project: Path, originals: Originals) -> None:
        self._originals = originals
        self._is_library_cache = leftovers.library_caches(project)
        self._project = project
        self._other_vaults = self._look_for_other_checks()

    def _look_for_other_checks(self) -> list[Path]:
        return [vault for vault in vaults.vaults_of(self._project) if vault != self._originals.folder]

    def refresh(self) -> None:
        self._other_vaults = self._look_for_other_checks()

    def before(self, action: Action, given: list[str]) -> None:
        if all(NOT_FILES.match(path) and not os.path.isfile(path) for path in given):
            return
        follows_links = action in ("write", "touch")
        paths = [os.path.realpath(path) if follows_links else _in_real_folder(path) for path in given]
        if action == "move":
            paths = list(_both_trees(*paths))
        for path in paths:
            if NOT_FILES.match(path):
                continue
            try:
                self._keep(action, path)
            except OSError as error:
                raise Unsafe(f"no copy of {path} could be kept ({error.strerror})") from None

    def _keep(self, action: Action, path: str) -> None:
        if action == "create" and os.path.lexists(path):  # the call will fail
            return
        if f"/{vaults.PREFIX}" in path:
            raise Unsafe(f"the job was about to change {path}, which is where the originals are kept")
        if path not in self._originals.by_path and self._is_held_by_another_check(path):
            raise Unsafe(f"another check in this folder is changing {path} too")
        if action == "write":
            self._originals.before_writing(path)
        elif action in ("remove", "move", "link"):
            self._originals.before_removing(path)
        else:
            self._originals.note(path)

    def _is_held_by_another_check(self, path: str) -> bool:
        """Then what is there now may be that check's scribble, and no original."""
        if not self._other_vaults or self._is_library_cache(path) or not os.path.isfile(path):
            return False
        for vault in self._other_vaults:
            with suppress(OSError):
                if any(original.path == path for original in read_ledger(vault)):
                    return not vaults.is_abandoned(vault)
        return False


def _in_real_folder(path: str) -> str:
    folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _both_trees(source: str, destination: str) -> Iterator[str]:
    """Moving a folder changes the name of all that it holds, and the two may even swap places."""
    yield from (source, destination)
    for top in (source, destination):
        if os.path.islink(top):
            continue
        for folder, subfolders, files in os.walk(top):
            for name in subfolders + files:
                relative = os.path.relpath(os.path.join(folder, name), top)
                yield from (os.path.join(source, relative), os.path.join(destination, relative))
