"""What each path held before the job first changed it, and how to put that back.

Say the job renames `last.pt` to `old.pt` and saves a new `last.pt`. Before the rename we write down that
`last.pt` was a file and `old.pt` was nothing, and give the file a second name in our folder, which costs
no space. Only a file that is written to in place has to be copied. Putting back removes `old.pt` and
gives the file its first name again.

Everything is on disk before the change is allowed, so a later check can finish what a killed one began.
"""

import filecmp
import json
import os
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

LEDGER = "originals.jsonl"


@dataclass(frozen=True)
class Original:
    path: str
    kind: Literal["nothing", "file", "link", "folder", "special"]
    inode: str = ""
    mode: int = 0
    modified_ns: int = 0
    target: str = ""  # of a symbolic link


def look_at(path: str) -> Original:
    """What is at `path` now. A path that leads through a link is some other path's business."""
    try:
        status = os.lstat(path)
    except OSError:
        return Original(path, "nothing")
    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
        return Original(path, "nothing")
    inode, mode = f"{status.st_dev}-{status.st_ino}", stat.S_IMODE(status.st_mode)
    if stat.S_ISREG(status.st_mode):
        return Original(path, "file", inode, mode, status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        return Original(path, "link", inode, mode, status.st_mtime_ns, os.readlink(path))
    return Original(path, "folder" if stat.S_ISDIR(status.st_mode) else "special", inode, mode)


def read_ledger(folder: Path) -> list[Original]:
    *whole_lines, _ = (folder / LEDGER).read_text().split("\n")
    return [Original(**json.loads(line)) for line in whole_lines]


class Originals:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_path: dict[str, Original] = {}
        self.changed_at: dict[str, float] = {}  # when the job last set about changing each path
        self._by_inode: dict[str, Original] = {}
        (folder / LEDGER).touch()
        for original in read_ledger(folder):
            self._remember(original)

    def _remember(self, original: Original) -> None:
        self.by_path[original.path] = original
        if original.kind != "nothing":
            self._by_inode.setdefault(original.inode, original)

    def note(self, path: str) -> None:
        self.changed_at[path] = time.time()
        if path not in self.by_path:
            original = look_at(path)
            with (self.folder / LEDGER).open("a") as ledger:
                ledger.write(json.dumps(asdict(original)) + "\n")
            self._remember(original)

    def before_writing(self, path: str) -> None:
        self.note(path)
        now = look_at(path)
        if now.kind == "file" and now.inode in self._by_inode and os.access(path, os.W_OK):
            with suppress(OSError):  # the link only serves the file's other names, if it has any
                os.link(path, self._link(now))
            self._make_copy(now)

    def before_removing(self, path: str) -> None:
        self.note(path)
        now = look_at(path)
        if now.kind == "file" and now.inode in self._by_inode and not self._link(now).exists():
            try:
                os.link(path, self._link(now))
            except OSError:  # it is on another file system
                self._make_copy(now)

    def _make_copy(self, file: Original) -> None:
        if not self._copy(file).exists():
            unfinished = self._copy(file).with_suffix(".part")
            try:
                shutil.copyfile(file.path, unfinished)
                unfinished.rename(self._copy(file))
            finally:
                unfinished.unlink(missing_ok=True)

    def _link(self, file: Original) -> Path:
        return self.folder / f"{file.inode}.link"

    def _copy(self, file: Original) -> Path:
        return self.folder / f"{file.inode}.copy"

    def new_paths(self) -> list[str]:
        """What is there now and was not before, each folder ahead of its contents."""
        unused = (path for path, original in self.by_path.items() if original.kind == "nothing")
        return sorted(path for path in unused if look_at(path).kind != "nothing")

    def is_an_original_renamed(self, path: str) -> bool:
        now = look_at(path)
        return now.inode in self._by_inode and (now.kind == "folder" or self._link(now).exists())

    def changed(self) -> list[Original]:
        """The originals that are not as they were, each folder ahead of its contents."""
        existed = (o for _, o in sorted(self.by_path.items()) if o.kind in ("file", "link", "folder"))
        return [original for original in existed if not self._is_intact(original)]

    def _is_intact(self, original: Original) -> bool:
        now = look_at(original.path)
        first = self._by_inode[original.inode]  # a file with two names may have been changed by the other
        if replace(now, path=first.path, inode=first.inode) != first:
            return False
        if original.kind != "file":
            return True
        if self._link(original).exists() and now.inode != original.inode:
            return False
        return not self._copy(original).exists() or _same_bytes(self._copy(original), Path(original.path))

    def copy_to(self, original: Original, place: Path) -> None:
        sources = (self._copy(original), self._link(original), Path(original.path))
        shutil.copyfile(next(source for source in sources if source.exists()), place)
        os.utime(place, ns=(time.time_ns(), original.modified_ns))

    def put_back(self, original: Original) -> None:
        path = Path(original.path)
        first = self._by_inode[original.inode]
        now = look_at(original.path)
        if now.kind == "folder" and original.kind != "folder":
            shutil.rmtree(path)
        elif now.kind not in ("nothing", "folder") and original.kind != "file":
            path.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        if original.kind == "folder":
            path.mkdir(exist_ok=True)
            path.chmod(first.mode)
            return
        if original.kind == "link":
            path.symlink_to(original.target)
        else:
            self._put_file_back(original, path, is_in_place=now.inode == original.inode)
            if look_at(str(path)).mode != first.mode:
                path.chmod(first.mode)
        os.utime(path, ns=(time.time_ns(), first.modified_ns), follow_symlinks=False)

    def _put_file_back(self, original: Original, path: Path, is_in_place: bool) -> None:
        link, copy = self._link(original), self._copy(original)
        itself = path if is_in_place else link
        if itself.exists() and copy.exists() and not _same_bytes(copy, itself):
            if not os.access(itself, os.W_OK):
                itself.chmod(original.mode | stat.S_IWUSR)
            shutil.copyfile(copy, itself)  # into the same file, which mends its other names too
        if is_in_place or not (link.exists() or copy.exists()):
            return
        beside = path.with_name(f".ddpkit-{original.inode}")
        beside.unlink(missing_ok=True)
        if link.exists():
            os.link(link, beside)
        else:
            shutil.copyfile(copy, beside)
        beside.replace(path)


def _same_bytes(a: Path, b: Path) -> bool:
    filecmp.clear_cache()  # it trusts sizes and times, which a job can set
    return filecmp.cmp(a, b, shallow=False)
