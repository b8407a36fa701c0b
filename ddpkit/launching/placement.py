"""Which device each rank gets, and which backend joins them."""

from dataclasses import dataclass

from ..records.errors import BadInput
from ..records.finding import count
from .job import one_of


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]
    backend: str

    def __str__(self) -> str:
        if self.devices[0] == "cpu":
            return "Gloo on the CPU"
        shared = len(set(self.devices)) < len(self.devices)
        backend = "NCCL" if self.backend == "nccl" else "Gloo"
        return f"{backend} on {'shared GPUs' if shared else 'a GPU each'}"


def place(world_size: int, device: str, backend: str, gpus: int, has_nccl: bool = True) -> Placement:
    """An explicit choice that cannot be met is an error, never a fallback."""
    one_of("device", device, ("auto", "cpu", "cuda"))
    one_of("backend", backend, ("auto", "gloo", "nccl"))
    if device == "cuda" and not gpus:
        raise BadInput("device='cuda' needs a GPU, and torch finds none")
    if backend == "nccl":
        if device == "cpu":
            raise BadInput("backend='nccl' cannot run on device='cpu'; use backend='gloo'")
        if gpus < world_size:
            raise BadInput(
                f"NCCL needs a GPU for each of {count(world_size, 'rank')}, and torch finds {gpus}"
            )
        if not has_nccl:
            raise BadInput("backend='nccl' needs a build of torch with NCCL, and this one has none")
    if device == "cpu" or not gpus:
        return Placement(("cpu",) * world_size, "gloo")
    if backend == "auto":
        backend = "nccl" if gpus >= world_size and has_nccl else "gloo"
    return Placement(tuple(f"cuda:{rank % gpus}" for rank in range(world_size)), backend)
