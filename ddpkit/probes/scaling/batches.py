"""Batches from a DataLoader. The ranks keep their samples, and the single rank collates all of them at once.

So the script's own collate function does the padding, just as it would for one large batch.
"""

import functools
import pickle
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ..fingerprint import fingerprint_of, leaves
from ..internals import place_of
from . import calls, feeds, joining, shelf


class Collated(NamedTuple):
    """How a batch and its samples travel from a worker."""

    batch: Any
    samples: bytes


class Delivery(NamedTuple):
    batch: bytes
    samples: bytes  # empty where the data set makes the batches
    fingerprint: str  # of the batch; equal tensors need not pickle alike


@dataclass
class KeepingSamples:
    collate: Callable[..., Any]

    def __call__(self, samples: Any) -> Collated:
        kept = shelf.packed(samples)  # first, since collating may change them
        return Collated(self.collate(samples), kept)


class Source(NamedTuple):
    number: int  # of its data set, in the order of first use
    collate: Callable[..., Any]


_datasets: list[Any] = []
_sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()  # by iterator
_delivered: Counter[feeds.Place] = Counter()


def install() -> None:
    DataLoader.__iter__ = _beginning(DataLoader.__iter__)  # type: ignore[method-assign]
    iterator, name = place_of("next_batch")
    setattr(iterator, name, _delivering(getattr(iterator, name)))


def _beginning(begin: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(begin)
    def __iter__(loader: Any) -> Any:
        collate = loader.collate_fn
        if not shelf.is_single() and loader.batch_sampler is not None:
            loader.collate_fn = KeepingSamples(collate)
        try:
            with calls.unfollowed():
                iterator = begin(loader)
        finally:
            loader.collate_fn = collate
        if not any(loader.dataset is known for known in _datasets):
            _datasets.append(loader.dataset)
        _sources[iterator] = Source(list(map(id, _datasets)).index(id(loader.dataset)), collate)
        return iterator

    return __iter__


def _delivering(deliver: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(deliver)
    def __next__(iterator: Any) -> Any:
        with calls.unfollowed():
            batch = deliver(iterator)
            if iterator not in _sources:
                return batch
            source = _sources[iterator]
            place = feeds.Place(feeds.LOADER, "", 0, source.number, torch.is_grad_enabled())
            if shelf.is_single():
                return _of_all_ranks(place, source, batch)
            return _kept(place, batch)

    return __next__


def _kept(place: feeds.Place, delivered: Any) -> Any:
    batch, samples = delivered if isinstance(delivered, Collated) else Collated(delivered, b"")
    _delivered[place] += 1
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]
    delivery = Delivery(shelf.packed(batch), samples, fingerprint_of(batch))
    feeds.on_batch(place, _delivered[place], delivery, tensors)
    return batch


def _of_all_ranks(place: feeds.Place, source: Source, own: Any) -> Any:
    stream = joining.streams().get(place)
    deliveries = stream.take(0) if stream else []
    if not (stream and deliveries):
        return own
    try:
        batch = _as_one(deliveries[:1] if stream.is_shared else deliveries, source.collate)
    except Exception as failure:  # the script's own collate function may raise anything
        shelf.doubt(f"the ranks' batches could not be joined: {failure}")
        return own
    joining.note_feeding(place, own, batch)
    return batch


def _as_one(deliveries: list[Delivery], collate: Callable[..., Any]) -> Any:
    batches = [pickle.loads(delivery.batch) for delivery in deliveries]
    if len(batches) == 1:
        return batches[0]
    for delivery in deliveries:
        again = collate(pickle.loads(delivery.samples)) if delivery.samples else None
        if fingerprint_of(again) != delivery.fingerprint:  # it draws, as for masked tokens
            return joining.joined(batches)
    return collate([sample for delivery in deliveries for sample in pickle.loads(delivery.samples)])
