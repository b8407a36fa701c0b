"""The life of a process just forked from a nursery: become what a new interpreter would be, then run."""

import importlib
import io
import linecache
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from ..probes import lifecycle, sites, watching
from ..probes.settings import settings
from . import commands, shipping, spawning
from .running import run_and_exit, run_script


def main(request: dict[str, Any], socket: int | None) -> NoReturn:
    """`socket` is the one that a store listens on, or the line to the script that spawns this process."""
    if socket is not None and request["task"]["kind"] == "spawned":
        _run_spawned(socket, request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    _log_to(Path(request["folder"], request["name"] + ".log"))
    if socket is not None:
        _serve_rendezvous(socket)
    _forget_the_nursery(request["folder"])
    try:
        watching.begin(request["name"], **request["header"])
    except BaseException:
        traceback.print_exc()  # the supervisor shows this log, as there will be no journal
        raise
    if request["task"]["kind"] == "function":
        run_and_exit(lambda: _run_function(request["task"], request["header"], request["name"]))
    if request["task"]["kind"] == "command":
        run_and_exit(lambda: commands.run_command(request["task"]["words"]))
    if settings.warm_spawns:
        spawning.offer(settings.warm_spawns)
    run_and_exit(lambda: run_script(request["task"]))


def _run_spawned(line: int, folder: str) -> NoReturn:
    code = spawning.take_over(line)
    _write_whole_lines()
    _forget_the_nursery(folder)
    watching.begin(role="helper")  # it learns what it is for as any spawned process does
    run_and_exit(lambda: exec(code, {}))


def _log_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.close(log)
    _write_whole_lines()


def _write_whole_lines() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")


def _serve_rendezvous(listener: int) -> NoReturn:
    """Like torchrun's agent, the store outlives any one rank."""
    from torch.distributed import TCPStore

    port = int(os.environ["MASTER_PORT"])
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while True:
        signal.pause()


def _forget_the_nursery(folder: str) -> None:
    """A fork inherits the generators' states; a new interpreter would draw its own."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy"].random.seed()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    importlib.invalidate_caches()
    sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    # Its sockets then go with the run's folder, even if we have to kill the rank.
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]

    # Cached bytecode is trusted to the second, and would miss a quick edit of a module.
    cached = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if sites.is_user_file(loader.path):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return cached(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _run_function(task: dict[str, Any], header: dict[str, Any], name: str) -> None:
    import torch
    import torch.distributed as dist

    sys.path[:], sys.argv[:] = task["path"], [""]
    rank, world_size = header["slot"], header["world_size"]
    device = torch.device(task["devices"][rank])
    os.environ["DDPKIT_DEVICE"] = str(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    function, args, kwargs, classes, cells = shipping.unpack(Path(settings.folder, "job.pickle"))
    for file, (cell, lines) in cells.items():
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        sites.cell_names[file] = cell
    _make_importable(classes)
    if task["init"]:
        with _without_gloos_banner(task["backend"]):
            dist.init_process_group(task["backend"], device_id=device if task["backend"] == "nccl" else None)
    result = function(rank, world_size, *args, **kwargs)
    shipping.write_result(result, classes, Path(settings.folder, name + ".result"))


@contextmanager
def _without_gloos_banner(backend: str) -> Iterator[None]:
    """In torch 2.9, Gloo prints a line as it connects. NCCL's lines were asked for, with NCCL_DEBUG."""
    lifecycle.flush_output()
    if backend == "gloo":
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(2, 1)  # both lead to the rank's log


def _make_importable(classes: list[type]) -> None:
    """Let torch.save and loader workers that are not forked pickle what the notebook defined."""
    for kind in classes:
        if kind.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(kind.__name__, kind)

    def by_value(pickler: Any, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and (value.__module__ == "__main__" or value in classes):
            return cloudpickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    ForkingPickler.reducer_override = by_value  # type: ignore[method-assign]
