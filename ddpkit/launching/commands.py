"""The user's own launch command, such as `torchrun ...` or `bash train.sh`: reading it and running it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ..records.errors import BadInput

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
LAUNCHER_PROGRAMS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed")
SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
RANKS_ASKED_FOR = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes)[= ](\d+)")


@dataclass
class Command:
    words: list[str]
    variables: dict[str, str]  # from the VAR=value in front

    @property
    def script(self) -> Path | None:
        """The user's file, where the command names one."""
        named = (Path(word) for word in self.words if word.endswith((".py", *SHELL_SUFFIXES)))
        return next((path for path in named if path.is_file()), None)

    @property
    def ranks_asked_for(self) -> int | None:
        found = RANKS_ASKED_FOR.search(" ".join(self.words))
        return int(found[1]) if found else None

    @property
    def only_runs_a_script(self) -> bool:
        """Whether it is `python train.py` with our own Python, which we can start warm ourselves."""
        program, *arguments = self.words
        is_our_python = Path(program).parent == Path(sys.executable).parent and os.path.samefile(
            program, sys.executable
        )
        return is_our_python and bool(arguments) and arguments[0].endswith(".py")


def read_command(target: str, args: list[str]) -> Command | None:
    """The command that `target` begins, or None if it is a Python script or module."""
    if target.startswith("-m "):
        module = target.removeprefix("-m ").strip()
        return Command([sys.executable, "-m", module, *args], {}) if module in LAUNCHER_MODULES else None
    words = [*_split(target), *args]
    variables = {}
    while words and ASSIGNMENT.match(words[0]) and not os.path.exists(words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    if not words:
        raise BadInput(f"{target} sets a variable, but no command follows it")
    start = _how_to_start(words[0], variables.get("PATH", search_path()))
    if start is None and (variables or len(words) > len(args) + 1):
        start = [sys.executable, words[0]] if words[0].endswith(".py") else None
        if start is None:
            raise BadInput(f"there is no script or command {words[0]}")
    return Command([*start, *words[1:]], variables) if start else None


def search_path() -> str:
    """Our own environment's programs are found even if it was never activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def _split(target: str) -> list[str]:
    """A whole command may come as one string, but a file's name may hold spaces too."""
    try:
        words = shlex.split(target)
    except ValueError:
        return [target]
    if os.path.exists(target) or len(words) < 2:
        return [target]
    is_command = ASSIGNMENT.match(words[0]) or shutil.which(words[0], path=search_path())
    return words if is_command or os.path.isfile(words[0]) else [target]


def _how_to_start(word: str, path: str) -> list[str] | None:
    if word.endswith(".py"):
        return None
    if not os.path.isfile(word):
        program = shutil.which(word, path=path)
        return [program] if program else None
    if Path(word).name in LAUNCHER_PROGRAMS:
        return [os.path.abspath(word)]
    with open(word, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!") and b"python" not in first_line:
        return [*os.fsdecode(first_line[2:]).split(), word]
    if word.endswith(SHELL_SUFFIXES):
        return ["bash", word]
    is_binary = b"\0" in first_line and os.access(word, os.X_OK)
    return [os.path.abspath(word)] if is_binary else None


def run_command(words: list[str]) -> None:
    raise SystemExit(subprocess.call(words))
