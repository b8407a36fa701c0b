"""Which device each rank gets, and which backend joins them."""

from dataclasses import dataclass

from ..records.errors import BadInput
from .job import one_of


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]
    backend: str

    @property
    def shares_gpus(self) -> bool:
        return self.devices[0] != "cpu" and len(set(self.devices)) < len(self.devices)

    def __str__(self) -> str:
        if self.devices[0] == "cpu":
            return "Gloo on the CPU"
        backend = "NCCL" if self.backend == "nccl" else "Gloo"
        return f"{backend} on {'shared GPUs' if self.shares_gpus else 'a GPU each'}"


def place(world_size: int, device: str, backend: str, gpus: int, has_nccl: bool = True) -> Placement:
    """An explicit choice that cannot be met is an error, never a fallback."""
    one_of("device", device, ("auto", "cpu", "cuda"))
    one_of("backend", backend, ("auto", "gloo", "nccl"))
    if device == "cuda" and not gpus:
        raise BadInput("device='cuda' needs a GPU, and torch finds none")
    if backend == "nccl":
        if device == "cpu":
            raise BadInput("backend='nccl' cannot run on device='cpu'; use backend='gloo'")
        if not gpus:
            raise BadInput("backend='nccl' needs a GPU, and torch finds none")
        if not has_nccl:
            raise BadInput("backend='nccl' needs a build of torch with NCCL, and this one has none")
    if device == "cpu" or not gpus:
        return Placement(("cpu",) * world_size, "gloo")
    if backend == "auto":  # NCCL on a shared GPU has never run, so it has to be asked for
        backend = "nccl" if gpus >= world_size and has_nccl else "gloo"
    return Placement(tuple(f"cuda:{rank % gpus}" for rank in range(world_size)), backend)
