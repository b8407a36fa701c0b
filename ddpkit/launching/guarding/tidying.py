"""After a run: put the originals back, and remove, move or leave what is new."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ...records.files import FileChanges
from . import leftovers, vaults
from .originals import Original, Originals

DYING_SECONDS = 0.5  # for which a job may still write after its check was killed


class Tidier:
    def __init__(self, project: Path, originals: Originals) -> None:
        self.changes = FileChanges()
        self.caches: set[str] = set()  # new paths that stay from run to run
        self._project, self._originals = project, originals
        self._is_library_cache = leftovers.library_caches(project)
        self._aside: Path | None = None

    def new_paths(self) -> list[str]:
        return [path for path in self._originals.new_paths() if not self._is_library_cache(path)]

    def start_afresh(self) -> None:
        _remove([path for path in self.new_paths() if path not in self.caches])
        self._put_back(self._originals.changed())

    def finish(self, moves_checkpoints: bool, first_step: float | None, spared: set[str]) -> None:
        """Leave the folder for the user, and drop our copies. `spared` paths are not the job's to touch."""
        ours = [path for path in self.new_paths() if path not in spared]
        _remove([path for path in ours if self._originals.is_an_original_renamed(path)])
        self._put_back([original for original in self._originals.changed() if original.path not in spared])
        if moves_checkpoints:
            fresh = [path for path in self.new_paths() if path not in self.caches | spared]
            for path in leftovers.checkpoints(fresh, self._originals.changed_at, first_step):
                if not any(Path(other).is_relative_to(path) for other in spared):
                    shutil.move(path, self._place_aside(path))
                    self.changes.moved.append(self.shown(path))
        stayed = [path for path in self.new_paths() if not os.path.isdir(path) and path not in spared]
        self.changes.stayed = [self.shown(p) for p in stayed if not leftovers.is_temporary(p, self._project)]
        shutil.rmtree(self._originals.folder)

    def finish_for_a_killed_check(self, died: float) -> None:
        """The user may have worked here since. What they changed stays, and nothing is thrown away."""
        paths = [path for path in self._originals.by_path if os.path.lexists(path)]
        files = [path for path in paths if not os.path.isdir(path)]
        spared = {path for path in files if os.lstat(path).st_ctime > died + DYING_SECONDS}
        for original in self._originals.changed():
            path = original.path
            if original.kind != "file" or self._is_library_cache(path):
                continue
            if path in spared:
                self._set_original_aside(original)
            elif os.path.isfile(path):
                shutil.copy2(path, self._place_aside(path))
                self.changes.moved.append(self.shown(path))
        self.finish(moves_checkpoints=True, first_step=None, spared=spared)

    def _set_original_aside(self, original: Original) -> None:
        place = self._place_aside(original.path)
        self._originals.copy_to(original, place)
        self.changes.warnings.append(
            f"{self.shown(original.path)} has changed since and was left alone; "
            f"what it held before that check is in {self.shown(str(place))}"
        )

    def _put_back(self, originals: list[Original]) -> None:
        failures = []
        for original in originals:
            try:
                self._originals.put_back(original)
            except OSError as error:  # the others can still be saved
                failures.append(error)
                continue
            shown = self.shown(original.path)
            is_worth_listing = original.kind != "folder" and not self._is_library_cache(original.path)
            if is_worth_listing and shown not in self.changes.put_back:
                self.changes.put_back.append(shown)
        if failures:
            raise failures[0]

    def _place_aside(self, path: str) -> Path:
        if self._aside is None:
            self._aside = vaults.new_hidden_folder(self._project, time.strftime(".ddpkit-moved-%Y%m%d-"))
            self.changes.moved_to = self.shown(str(self._aside))
        place = self._aside / self.shown(path).lstrip(os.sep)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def shown(self, path: str) -> str:
        return path.removeprefix(f"{self._project}{os.sep}")


def _remove(paths: list[str]) -> None:
    for path in reversed(paths):
        if os.path.isdir(path) and not os.path.islink(path):
            with suppress(OSError):  # it holds something that is not the job's
                os.rmdir(path)
        else:
            Path(path).unlink(missing_ok=True)
