"""What each DataLoader delivers, and which generators its workers draw from."""

import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from ..records.calls import Site
from . import children, datasets, deferred, generators, inputs, schedule, sites
from .fingerprint import Round
from .internals import place_of
from .journal import journal
from .patching import Observation, observe

FETCHES_WATCHED = 3  # in each worker
EPOCHS_SAMPLED = 3  # of each loader, in a job that is no longer fingerprinted throughout


@dataclass
class Epoch:
    """One pass over a loader."""

    loader: int
    dataset: Any
    batch_size: int | None
    ordered: bool
    indices: deque[Any] = field(default_factory=deque)  # asked for and not yet delivered
    worker: int | None = None
    finished: bool = False
    is_fingerprinted: bool = True  # so far, without a break


_made_at: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()  # by iterator
_starting: list[Epoch] = []  # an iterator with workers asks for indices before we have seen it
_epochs_begun: Counter[Site] = Counter()
_fetches: Counter[int] = Counter()


def install() -> None:
    observe(Subset, "__init__", _on_create)
    observe(DataLoader, "__init__", _on_create)
    observe(DataLoader, "__iter__", _on_epoch)
    observe(*place_of("next_indices"), _on_indices)
    observe(*place_of("batch_from_worker"), _on_batch_from_worker)
    observe(*place_of("next_batch"), _on_batch)
    observe(*place_of("fetch_by_index"), _on_fetch)
    observe(*place_of("fetch_from_stream"), _on_fetch)
    observe(*place_of("fetch_by_index"), generators.on_fetch)
    observe(*place_of("fetch_from_stream"), generators.on_fetch)


def _on_create(made: Any, *args: Any, **kwargs: Any) -> Observation:
    _made_at[made] = sites.here()
    yield


def _describe(loader: Any) -> dict[str, Any]:
    base, _ = datasets.unwrap(loader.dataset, [])
    stream = isinstance(base, IterableDataset)
    return {
        "site": _made_at.get(loader) or sites.here(),
        "split": _made_at.get(loader.dataset, ()) if base is not loader.dataset else (),
        "fetch": sites.definition_of(getattr(type(base), "__iter__" if stream else "__getitem__", None)),
        "dataset": "" if stream else datasets.identity(base),
        "stream": stream,
        "workers": loader.num_workers,
        **datasets.sampling(loader),
    }


def _on_epoch(loader: Any) -> Observation:
    if loader not in _ids:
        _ids[loader] = journal.define_once("loader", **_describe(loader))
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    epoch = Epoch(_ids[loader], loader.dataset, size, loader.in_order)
    made_at = _made_at.get(loader, ())
    children.for_workers.update(loader=epoch.loader, epoch=_epochs_begun[made_at])
    if _epochs_begun[made_at] < EPOCHS_SAMPLED:
        schedule.look_at_epoch()
        journal.follow_schedule()
    epoch.is_fingerprinted = _epochs_begun[made_at] < EPOCHS_SAMPLED or schedule.is_early()
    _epochs_begun[made_at] += 1
    journal.write("epoch", loader=epoch.loader, complete=False, length=_length(loader), site=sites.here())
    _starting.append(epoch)
    try:
        iterator = yield
        _epochs[iterator] = epoch
    finally:
        _starting.pop()


def _length(loader: Any) -> int | None:
    """Asking a stream's loader for its length would make it warn of batches beyond that."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _on_indices(iterator: Any) -> Observation:
    epoch = _starting[-1] if _starting else _epochs.get(iterator)
    indices = yield
    if epoch and indices is not StopIteration and not isinstance(epoch.dataset, IterableDataset):
        epoch.indices.append(indices)


def _on_batch_from_worker(iterator: Any, data: Any, worker: int) -> Observation:
    if iterator in _epochs:
        _epochs[iterator].worker = worker
    yield


def _on_batch(iterator: Any) -> Observation:
    batch = yield
    epoch = _epochs.get(iterator)
    if epoch is None or epoch.finished:
        return
    if batch is StopIteration:
        epoch.finished = True
        journal.write("epoch", loader=epoch.loader, complete=True)
        return
    inputs.on_batch()
    asked = epoch.indices.popleft() if epoch.indices else None
    epoch.is_fingerprinted = epoch.is_fingerprinted and schedule.wants_data()
    indices = None
    if epoch.ordered and epoch.is_fingerprinted:
        indices = _base_indices(epoch.dataset, asked)
    size = len(asked) if isinstance(asked, list) else epoch.batch_size
    with Round(epoch.is_fingerprinted) as taken:
        whole = taken.of_value(batch)
        samples = datasets.sample_hashes(taken, batch, size)
    deferred.write(
        "batch",
        [taken],
        lambda: {"hash": whole(), "samples": samples()},
        loader=epoch.loader,
        indices=indices,
        worker=epoch.worker,
        grad=torch.is_grad_enabled(),
        site=sites.here(),
    )


def _base_indices(dataset: Any, asked: Any) -> list[int] | None:
    try:
        _, indices = datasets.unwrap(dataset, asked if isinstance(asked, list) else [asked])
        return indices
    except (TypeError, ValueError, RuntimeError):  # a sampler may yield keys of any kind
        return None


def _on_fetch(fetcher: Any, indices: Any) -> Observation:
    worker = get_worker_info()
    if worker is None or journal.muted or _fetches[worker.id] >= FETCHES_WATCHED:
        return
    fetch = _fetches[worker.id]
    _fetches[worker.id] += 1
    held = dict(datasets.generators_in(worker.dataset))
    if fetch == 0:
        for generator in held.values():
            generators.follow_object(generator)
    watched = held | generators.objects_made
    watched.update({name: name for name in (generators.TORCH, generators.NUMPY, generators.PYTHON)})
    before = {name: generators.state_of(generator) for name, generator in watched.items()}
    generators.reseeded.clear()
    yield
    for name, generator in watched.items():
        kind = generators.name_of(generator) or name
        after = generators.state_of(generator)
        if after != before[name] and kind not in generators.reseeded:
            journal.write(
                "worker-draws", generator=name, state=before[name], worker=worker.id, fetch_number=fetch
            )
    generators.look_for_draws()
