"""The events that only a check with --resume writes. docs/resume.md describes the lines."""

import re
from dataclasses import field
from typing import Any, NamedTuple

from .events import Event, event

# A zip file (torch.save, .npz), a pickle, NumPy's own, HDF5, safetensors, and gzip.
TENSOR_FORMATS = re.compile(rb'PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|.{4}\0{4}\{"|\x1f\x8b', re.DOTALL)
HEADER_BYTES = 16


@event("saved")
class Saved(Event):
    """A file was written. The line comes at the end of the next step, when the file can be looked at."""

    path: str
    steps: int  # finished before it was written
    passes: int  # backward passes made before it was written
    is_binary: bool = False  # in a format that tensors are kept in
    follows_state_dict: bool = False  # state_dict() had been called since the last step
    in_background: bool = False  # another thread wrote it, while training went on


@event("read-back")
class ReadBack(Event):
    """A restart opened a file that is named like a checkpoint."""

    path: str
    is_the_users: bool = False  # it was there before the check


@event("generators")
class GeneratorStates(Event):
    """A fingerprint of each generator, just after a step."""

    states: dict[str, str]


class Part(NamedTuple):
    """Something that training carries from one step to the next."""

    kind: str  # such as weights, buffers or optimizer; docs/resume.md lists them
    owner: str  # the name of its class
    values: dict[str, Any]  # numbers, or fingerprints


@event("held")
class Held(Event):
    """All that a rank holds as a backward pass begins."""

    passes: int
    parts: list[Part] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.parts = [Part(*written) for written in self.parts]


def family_of(path: str) -> str:
    """The same for the files of successive checkpoints: `out/step-500.pt` gives `out/step-#.pt`."""
    return re.sub(r"\d+(\.\d+)?", "#", path)


def holds_tensors(header: bytes) -> bool:
    """Whether a file that begins so is in a format that tensors are kept in."""
    return bool(TENSOR_FORMATS.match(header))
