"""What the probes need from a rehearsal, which they do not import. It needs no torch.

The launcher fills in `install`, and installing a rehearsal fills in the rest.
"""

from collections.abc import Callable
from typing import Any

install: Callable[[int], None]  # gives this process that many pretend GPUs
generator: Any = None  # the CPU generator that stands in for CUDA's
