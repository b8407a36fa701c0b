"""What can be told of a data set and its sampler without asking either for a sample."""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from . import generators
from .fingerprint import (
    Round,
    is_on_host,
    is_plain_array,
    leaves,
    memory_of,
    text_hash,
    unobserved,
)

ROWS_PROBED = 64  # of a store that may be far too large to hash whole
MOST_STORES_IN_A_LIST = 8  # a longer list holds samples, not columns of them
MOST_TRANSFORMS = 32  # looked at, in one list
SAMPLE_WIDTH = 12  # hex digits of one sample's fingerprint
SHUFFLERS = {"shuffle", "randperm", "permutation"}


def unwrap(dataset: Any, indices: list[Any]) -> tuple[Any, list[int]]:
    """The data set under any Subsets, and the indices into it."""
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, [int(index) for index in indices]


def identity(dataset: Any) -> str:
    """Equal on ranks for which an index means the same stored sample; empty where that is unknown."""
    if isinstance(dataset, ConcatDataset):
        parts = [identity(part) for part in dataset.datasets]
        return text_hash(parts) if all(parts) else ""
    if not hasattr(dataset, "__len__"):
        return ""
    stores = [store for store in _stores(dataset, depth=3) if len(store) >= len(dataset) > 0]
    if not any(len(store) == len(dataset) for store in stores):
        return ""
    folders = [
        str(value) for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, str | PurePath)
    ]
    return text_hash([len(dataset), folders, *map(_probe, stores)])


def _stores(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim:
            yield value
    elif hasattr(value, "iloc"):
        yield value.to_numpy()
    elif isinstance(value, list | tuple | range | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        yield items
        if depth and len(items) <= MOST_STORES_IN_A_LIST:
            for item in items:
                yield from _stores(item, depth - 1)
    elif isinstance(value, Dataset) and depth:
        for attribute in vars(value).values():
            yield from _stores(attribute, depth - 1)


def _probe(store: Any) -> list[str]:
    with unobserved():
        rows = [store[row] for row in range(0, len(store), max(1, len(store) // ROWS_PROBED))]
    with Round() as taken:
        hashes = [taken.of_value(_comparable(row)) for row in rows]
    taken.wait()  # once for a loader, not in every step
    return [fingerprint() for fingerprint in hashes]


def _comparable(row: Any) -> Any:
    if isinstance(row, np.ndarray) and row.dtype.hasobject:
        return row.tolist()
    if hasattr(row, "__fspath__"):
        return str(row)
    return row


def sample_hashes(taken: Round, batch: Any, size: int | None) -> Callable[[], list[str]]:
    """A fingerprint for each sample of a collated batch, which has at most `size` of them."""
    if not taken.is_wanted:
        return list
    parts = leaves(batch)
    columns = [part for part in parts if _is_column(part) and size and len(part) <= size]
    if not columns:
        is_list_of_samples = isinstance(batch, list) and size and len(batch) == size
        samples = [taken.of_value(sample) for sample in (batch if is_list_of_samples else [batch])]
        return lambda: [sample()[:SAMPLE_WIDTH] for sample in samples]
    rows = max(map(len, columns))
    hashed = [_row_hashes(taken, column) for column in columns if len(column) == rows]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == rows:
        hashed.append(texts.copy)
    return lambda: [text_hash(row)[:SAMPLE_WIDTH] for row in zip(*(column() for column in hashed))]


def _is_column(part: Any) -> bool:
    dense = type(part) is torch.Tensor and part.layout == torch.strided and not part.is_nested
    return bool((dense or is_plain_array(part)) and part.ndim and all(part.shape))


def _row_hashes(taken: Round, column: Any) -> Callable[[], list[Any]]:
    if isinstance(column, np.ndarray):
        return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in column].copy
    with unobserved():
        if not is_on_host(column):
            return taken.of_each(column.detach().unbind())
        column = column.detach().contiguous()
    memory, width = memory_of(column).cast("B"), column.nbytes // len(column)
    starts = range(0, len(memory), width)
    return [xxhash.xxh3_64_intdigest(memory[start : start + width]) for start in starts].copy


def sampling(loader: Any) -> dict[str, Any]:
    """Whether the loader is meant to shuffle, and whether it draws with replacement."""
    chain = [loader.batch_sampler, loader.sampler]
    for link in chain:  # grows as it goes: a sampler may wrap another
        inner = [getattr(link, name, None) for name in ("sampler", "batch_sampler", "_sampler")]
        chain += [found for found in inner if found is not None and all(found is not seen for seen in chain)]
    chain = [link for link in chain if link is not None and not isinstance(link, SequentialSampler)]
    named = [link for link in chain if isinstance(link, Sampler) and "Batch" not in type(link).__name__]
    return {
        "sampler": type(named[0]).__name__ if named else "",
        "shuffles": any(map(_shuffles, [*chain, loader.dataset])),
        "replacement": any(getattr(link, "replacement", False) is True for link in chain),
        "shards": max(map(_shards_of, chain), default=0),
    }


def _shards_of(sampler: Any) -> int:
    shards = getattr(sampler, "num_replicas", 0)
    return shards if isinstance(shards, int) else 0


def _shuffles(source: Any) -> bool:
    if not hasattr(type(source), "__iter__"):
        return False
    if isinstance(getattr(source, "shuffle", None), bool):
        return bool(source.shuffle)
    calls = getattr(getattr(type(source).__iter__, "__code__", None), "co_names", ())
    random_kinds = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return isinstance(source, random_kinds) or bool(SHUFFLERS.intersection(calls))


def generators_in(value: Any, path: str = "dataset", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The Generator objects that a data set or its transforms hold."""
    if generators.name_of(value):
        yield path, value
    elif isinstance(value, list | tuple) and depth:
        for place, item in enumerate(value[:MOST_TRANSFORMS]):
            yield from generators_in(item, f"{path}[{place}]", depth - 1)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | torch.Tensor):
        for name, item in list(vars(value).items()):
            yield from generators_in(item, f"{path}.{name}", depth - 1)
