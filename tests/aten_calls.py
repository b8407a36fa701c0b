"""Look up every aten call of a block in the table of ops that vary on CUDA."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddpkit.diagnosis.gpu.table import lookup


class TableHits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.keys = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        schema = func._schema.arguments
        values = {a.name: a.default_value for a in schema} | dict(zip((a.name for a in schema), args))
        arguments = {}
        for name, value in (values | (kwargs or {})).items():
            if isinstance(value, torch.Tensor):
                arguments[name] = str(value.dtype).removeprefix("torch.")
                arguments[f"{name}.shape"] = list(value.shape)
            elif isinstance(value, bool | int | str | None):
                arguments[name] = value
        self.calls += 1
        if row := lookup(func.overloadpacket.__name__, arguments, torch.__version__):
            self.keys.add(row.key)
        return func(*args, **(kwargs or {}))
