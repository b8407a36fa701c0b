"""Cutting batches out of the middle of every epoch, so that a short run reaches an epoch's end.

Each rank loses the same number, so what matters at the end stays as it was. With a cut of 592:

    rank 0   601 batches:  0 1 [2 ... 593] 594 ... 599 600    9 are left, and the last is still short
    rank 1   600 batches:  0 1 [2 ... 593] 594 ... 599        8 are left, still one fewer

The cut is made among a loader's indices, so no sample is loaded for nothing. Ranks agree on it through
a file in the run's folder, since a collective of ours would change the job.
"""

import fcntl
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import asdict, dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from . import sites
from .internals import place_of, private
from .journal import journal
from .patching import Observation, observe
from .settings import settings

BATCHES_BEFORE_CUT = 2

_made_on: Counter[str] = Counter()  # how many loaders each line has made


@dataclass
class Cut:
    """What was decided for a loader."""

    length: int
    batches: int
    loader: str = ""


class ShortenedSampler:
    """A loader's batches of indices, less `cut` of them."""

    def __init__(self, sampler: Any, cut: int) -> None:
        self.sampler, self.cut = sampler, cut

    def __len__(self) -> int:
        return len(self.sampler) - self.cut

    def __iter__(self) -> Iterator[Any]:
        return self._without_the_middle(iter(self.sampler))  # a sampler may shuffle as iter() is called

    def _without_the_middle(self, batches: Iterator[Any]) -> Iterator[Any]:
        yield from itertools.islice(batches, min(BATCHES_BEFORE_CUT, len(self) - 1))
        sizes = {len(batch) for batch in itertools.islice(batches, self.cut) if isinstance(batch, Sized)}
        journal.write("cut", batches=self.cut, one_size=len(sizes) <= 1)
        yield from batches


def install() -> None:
    """Shorten every DataLoader, if the settings ask for it."""
    if not settings.shorten:
        return
    whole = private("index_sampler").fget  # what a DataLoader iterates over and measures
    setattr(*place_of("index_sampler"), property(lambda loader: _shortened(loader, whole(loader))))
    observe(DataLoader, "__init__", _name_loader)


def _name_loader(loader: Any, *args: Any, **kwargs: Any) -> Observation:
    """The n-th loader that a line makes is the same loader on every rank."""
    lines = " ".join(f"{frame.file}:{frame.line}" for frame in sites.here())
    _made_on[lines] += 1
    loader._ddpkit_name = f"{lines} #{_made_on[lines]}"
    yield


def _shortened(loader: Any, sampler: Any) -> Any:
    if isinstance(loader.dataset, IterableDataset):
        return sampler
    try:
        length = len(sampler)
    except (TypeError, NotImplementedError):
        return sampler
    known = vars(loader).setdefault("_ddpkit_cuts", {})
    if length not in known:
        known[length] = _agree_on_cut(getattr(loader, "_ddpkit_name", ""), length)
    if not known[length]:
        return sampler
    return ShortenedSampler(sampler, known[length])


def _agree_on_cut(loader: str, length: int) -> int:
    """The first rank to meet a loader decides, and the others read its decision."""
    with open(os.path.join(settings.folder, "cuts"), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        decided = [Cut(**planned) for planned in settings.shorten["planned"]]
        decided += [Cut(**json.loads(line)) for line in file]
        batches = choose_cut(loader, length, decided, settings.shorten["keep"], settings.shorten["multiple"])
        if batches and batches >= length:
            journal.write("unequal-cut")
            batches = max(0, length - 1)
        print(json.dumps(asdict(Cut(length, batches, loader))), file=file)
    return batches


def choose_cut(loader: str, length: int, decided: list[Cut], keep: int, multiple: int) -> int:
    """Equal lengths come first: wherever they were made, those loaders must still end together."""
    as_long = [cut for cut in decided if cut.length == length]
    same_loader = [cut for cut in decided if loader and cut.loader == loader]
    nearly_as_long = [cut for cut in decided if abs(cut.length - length) == 1 and cut.batches < length]
    for cut in as_long + same_loader + nearly_as_long:
        return cut.batches
    return longest_cut(length, keep, multiple)


def longest_cut(length: int, keep: int, multiple: int) -> int:
    """The largest multiple of `multiple` that leaves at least `keep` batches."""
    return max(0, length - keep) // multiple * multiple
