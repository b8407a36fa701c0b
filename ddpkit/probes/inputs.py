"""What a model is fed where there is neither a DDP wrapper nor a DataLoader to tell.

Only a hook on all modules can see that. It slows every call and a compiler would trace it, so it is
set at the first backward pass of such a job, and taken off as soon as there is a better way.
"""

from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from . import deferred, groups, schedule, sites
from .fingerprint import Round
from .internals import private
from .journal import journal
from .patching import Observation, uncompiled

MOST_IN_A_PASS = 8

_hook: RemovableHandle | None = None
_given_up = False
_seen_in_pass = 0
_fresh_batch = False
_passes_from_loader = 0


def on_batch() -> None:
    global _fresh_batch
    _fresh_batch = torch.is_grad_enabled()


def on_gradients() -> None:
    global _hook, _seen_in_pass, _fresh_batch, _passes_from_loader
    if _fresh_batch:
        _passes_from_loader += 1
    _seen_in_pass, _fresh_batch = 0, False
    if _passes_from_loader > 1:  # the first may follow a mere peek at a batch
        stop()
    if _hook is None and groups.joined and not _given_up:
        _hook = register_module_forward_pre_hook(_on_call)


def stop() -> None:
    global _given_up
    _given_up = True
    if _hook is not None:
        _hook.remove()


def on_compiler_use(*args: Any, **kwargs: Any) -> Observation:
    stop()
    yield


@uncompiled
def _on_call(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    global _seen_in_pass
    if _seen_in_pass >= MOST_IN_A_PASS or not torch.is_grad_enabled() or not schedule.wants_data():
        return
    # What has been through a trained layer needs a gradient; data does not.
    data = [value for value in args if type(value) is torch.Tensor and not value.requires_grad]
    if data and private("graph_task_id")() == -1:
        _seen_in_pass += 1
        try:
            with Round() as taken:
                fingerprint = taken.of_value(data)
            deferred.write("input", [taken], lambda: {"hash": fingerprint()}, site=sites.here())
        except Exception as failure:
            journal.skipped(f"a probe failed and missed a call: {failure!r}")
