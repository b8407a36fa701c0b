"""What --resume needs to see. `settings.resume` says how much:

watch           in every run: the files written while training, and the generators after each step
look_after      counts of backward passes, after which to write down all that the rank holds
families        in a restart: the names of checkpoints, whose reading is to be written down
restarted_at    in a restart: the time by which those had been written
awaits          in the run that is stopped: files that a thread must finish first
keeps_buckets   whether DDP is to keep its first buckets; this one changes the job
"""

from torch.distributed import Reducer

from ..internals import place_of
from ..settings import settings
from . import checkpoints, holdings, streams


def install() -> None:
    for probe in (holdings, checkpoints, streams):
        probe.install()
    if settings.resume.get("keeps_buckets"):
        setattr(*place_of("rebuild_buckets"), _keep_buckets)


def _keep_buckets(reducer: Reducer) -> bool:
    return False
