"""The hidden folder in which a check keeps originals, and how to tell that its check has died."""

import json
import os
import socket
import tempfile
import time
from pathlib import Path

import psutil
import xxhash

from .originals import LEDGER

PREFIX = ".ddpkit-originals-"
OWNER = "owner.json"  # its modification time is the check's last sign of life
SILENT_FOR_GOOD = 120.0  # seconds, for a check on another machine


def home_for(project: Path) -> Path:
    """The project itself, where keeping a file costs only a hard link; unless that is read-only."""
    if os.access(project, os.W_OK):
        return project
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "ddpkit" / xxhash.xxh3_64_hexdigest(bytes(project))


def new_hidden_folder(project: Path, prefix: str) -> Path:
    home_for(project).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=home_for(project)))
    (folder / ".gitignore").write_text("*\n")
    return folder


def claim(vault: Path) -> None:
    me = {"host": socket.gethostname(), "pid": os.getpid(), "began": psutil.Process().create_time()}
    unfinished = vault / f"{OWNER}.part"
    unfinished.write_text(json.dumps(me))
    unfinished.replace(vault / OWNER)


def vaults_of(project: Path) -> list[Path]:
    return sorted(ledger.parent for ledger in home_for(project).glob(f"{PREFIX}*/{LEDGER}"))


def last_sign_of_life(vault: Path) -> float:
    return (vault / OWNER).stat().st_mtime


def is_abandoned(vault: Path) -> bool:
    try:
        owner = json.loads((vault / OWNER).read_bytes())
        if owner["host"] != socket.gethostname():
            return time.time() - last_sign_of_life(vault) > SILENT_FOR_GOOD
        process = psutil.Process(owner["pid"])
        is_another = abs(process.create_time() - owner["began"]) > SILENT_FOR_GOOD  # it got the same pid
        return is_another or process.status() == psutil.STATUS_ZOMBIE or owner.get("gave_up", False)
    except psutil.NoSuchProcess:
        return True
    except OSError:  # its check has just ended, or it is another user's
        return False


def abandon(vault: Path) -> None:
    """Leave it for the next check, though this process lives on."""
    owner = json.loads((vault / OWNER).read_bytes())
    (vault / OWNER).write_text(json.dumps({**owner, "gave_up": True}))
