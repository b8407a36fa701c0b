"""Record one rank of a job that torchrun starts.

torchrun --nnodes 2 ... -m ddpkit.record --out DIR train.py --lr 0.1
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

from .launching.running import run_script
from .launching.targets import script_task
from .probes import lifecycle, watching
from .probes.journal import journal
from .probes.settings import LEVELS, VARIABLE, Settings
from .records.errors import BadInput

__all__: list[str] = []


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun ... -m ddpkit.record", allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the journals go")
    parser.add_argument("--watch", choices=LEVELS[1:], default="steps")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS")
    options = parser.parse_args()
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        parser.error("RANK and WORLD_SIZE are not set: start this with torchrun, or use `ddpkit check`")
    target = f"-m {options.script}" if options.module else options.script
    try:
        task, _ = script_task(target, options.args)
    except BadInput as error:
        parser.error(str(error))

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    folder = options.out.absolute() / _job_name(options.out, rank)
    os.environ[VARIABLE] = Settings(
        str(folder), level=options.watch, local=False, user_roots=task["roots"]
    ).to_json()
    info = {"target": target, "watch": options.watch}
    watching.begin(f"rank-{rank}", role="rank", slot=rank, world_size=world_size, info=info)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        journal.give_up(error)
    journal.open()
    del sys.path[0]  # `python -m` put the working folder there; run_script adds what python would
    with lifecycle.recorded_ending():
        run_script(task)


def _job_name(out: Path, rank: int) -> str:
    """A name that all ranks of this attempt share, and no other job or restart does."""
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # With no store to ask, the scheduler's job id and this rank's earlier journals have to do.
        job = re.sub(
            r"\W", "_", os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID", "job")
        )
        return f"{job}-{len(list(out.glob(f'{job}-*/rank-{rank}.jsonl'))) + 1}"
    proposal = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    # In a child, so that the script can still set things up before this process imports torch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_agree_on_name, proposal, rank, restarts).result()


def _agree_on_name(proposal: str, rank: int, restarts: int) -> str:
    """The first rank to reach torchrun's own store names the attempt. Nobody waits for anybody."""
    from torch.distributed import TCPStore

    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=5))
    attempt = max(store.add(f"ddpkit/starts/{rank}", 1), restarts + 1)
    return store.compare_set(f"ddpkit/name/{attempt}", "", proposal).decode()


if __name__ == "__main__":
    main()
