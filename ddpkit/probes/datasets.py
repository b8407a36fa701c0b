"""What can be told of a data set and its sampler without asking either for a sample."""

from collections.abc import Iterator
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
    fingerprint_of,
    fingerprints,
    is_plain_array,
    leaves,
    memory_of,
    text_hash,
    unobserved,
)

ROWS_PROBED = 64  # of a store that may be far too large to hash whole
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
    stores = [store for store in _stores(dataset, 3) if len(store) >= len(dataset) > 0]
    if not any(len(store) == len(dataset) for store in stores):
        return ""
    folders = [
        str(value) for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, str | PurePath)
    ]
    return text_hash([len(dataset), folders, *map(_probe, stores)])


def _stores(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield from [value] if value.ndim else []
    elif hasattr(value, "iloc"):
        yield value.to_numpy()
    elif isinstance(value, list | tuple | range | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        yield items
        yield from (
            s for item in (items if len(items) <= 8 and depth else ()) for s in _stores(item, depth - 1)
        )
    elif isinstance(value, Dataset) and depth:
        yield from (store for attribute in vars(value).values() for store in _stores(attribute, depth - 1))


def _probe(store: Any) -> list[str]:
    with unobserved():
        rows = [store[row] for row in range(0, len(store), max(1, len(store) // ROWS_PROBED))]
    rows = [row.tolist() if isinstance(row, np.ndarray) and row.dtype.hasobject else row for row in rows]
    return [fingerprint_of(str(row) if hasattr(row, "__fspath__") else row) for row in rows]


def sample_hashes(batch: Any, size: int | None) -> list[str]:
    """A fingerprint for each sample of a collated batch, which has at most `size` of them."""
    parts = leaves(batch)
    columns = [part for part in parts if _is_column(part) and size and len(part) <= size]
    if not columns:
        whole = isinstance(batch, list) and size and len(batch) == size
        return [fingerprint_of(item)[:SAMPLE_WIDTH] for item in (batch if whole else [batch])]
    rows = max(map(len, columns))
    hashed = [_row_hashes(column) for column in columns if len(column) == rows]
    texts = [part for part in parts if isinstance(part, str)]
    return [text_hash(row)[:SAMPLE_WIDTH] for row in zip(*hashed, *([texts] if len(texts) == rows else []))]


def _is_column(part: Any) -> bool:
    dense = type(part) is torch.Tensor and part.layout == torch.strided and not part.is_nested
    return bool((dense or is_plain_array(part)) and part.ndim and all(part.shape))


def _row_hashes(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in column]
    with unobserved():
        column = column.detach().contiguous()
        if not column.is_cpu:
            return fingerprints(column.unbind())
    memory, width = memory_of(column).cast("B"), column.nbytes // len(column)
    return [xxhash.xxh3_64_intdigest(memory[start : start + width]) for start in range(0, len(memory), width)]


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
    }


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
        for place, item in enumerate(value[:32]):
            yield from generators_in(item, f"{path}[{place}]", depth - 1)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | torch.Tensor):
        for name, item in list(vars(value).items()):
            yield from generators_in(item, f"{path}.{name}", depth - 1)
