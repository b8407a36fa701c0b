"""The user's own launch command, such as `torchrun ...` or `bash train.sh`."""

import subprocess


def run_command(words: list[str]) -> None:
    raise SystemExit(subprocess.call(words))
