"""Which probes each watch level turns on."""

import os

import torch
import wrapt

from . import (
    children,
    collectives,
    environment,
    generators,
    groups,
    lifecycle,
    lines,
    loaders,
    models,
    operations,
    rehearsal,
    rendezvous,
    steps,
)
from .internals import place_of
from .patching import observe
from .settings import settings


def install_probes() -> None:
    if settings.rehearsed_gpus:
        rehearsal.install(settings.rehearsed_gpus)
    if settings.deterministic:
        _insist_on_determinism()
    if settings.local:
        rendezvous.install()
    children.install()
    lifecycle.last_words.append(environment.write_environment)
    if settings.watches("collectives"):
        for probe in (groups, collectives, models, steps):
            probe.install()
    if settings.watches("steps"):
        generators.install()
        loaders.install()
        children.on_fork.append(generators.begin)
        lifecycle.last_words.append(generators.look_for_draws)
        wrapt.register_post_import_hook(
            lambda _: observe(*place_of("compile_graph"), operations.on_compile), "torch._dynamo"
        )
    if settings.watches("ops") or settings.survey:
        operations.install()
        children.on_fork.append(operations.forget)
        lifecycle.last_words.append(operations.flush)
    if settings.trace:
        lines.install()


def _insist_on_determinism() -> None:
    """The remedy for a nondeterministic op. The script is not allowed to turn it off again."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.use_deterministic_algorithms = lambda *args, **kwargs: None
