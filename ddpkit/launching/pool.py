"""Keeping nurseries between launches, and lending them out so that hash seeds keep changing."""

import atexit
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

IDLE_SECONDS = 600.0
MOST_WARM_RANKS = 8
MOST_IDLE = 4  # unless the last job had more ranks
# What Python, torch or a native library reads as it loads. A nursery serves only the values it began with.
READ_AT_IMPORT = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|NPY|ATEN|DNNL|ONEDNN|MALLOC|LD|DYLD|LC|TRITON|GLOG|CXX|CC)(_\w+)?"
    r"|(PY)?TORCH(?!ELASTIC|INDUCTOR_CACHE_DIR)\w+|PYTHON(?!HASHSEED)\w+|LANG|TZ|TMPDIR|HOME"
)
START = "import sys; sys.path.append({!r}); from ddpkit.launching.nursery import main; sys.path.pop(); main()"


def read_at_import(name: str) -> bool:
    return bool(READ_AT_IMPORT.fullmatch(name))


class Nursery:
    """Our end of one nursery process."""

    def __init__(self, environment: dict[str, str], warm: bool) -> None:
        self.key = _key(environment)
        self.hash_seed = int(pinned_hash_seed(environment) or random.SystemRandom().randrange(1, 2**32))
        self.reusable = warm
        self.used = time.monotonic()
        self.connection, theirs = multiprocessing.Pipe()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the nursery)
        code = START.format(str(Path(__file__).parents[2]))
        arguments = [theirs.fileno(), "warm" if warm else "cold", IDLE_SECONDS, os.getpid()]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, *map(str, arguments)],
                env={**environment, "PYTHONHASHSEED": str(self.hash_seed)},
                stdin=subprocess.DEVNULL,
                stdout=self.errors,
                stderr=self.errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # an interrupt is for the supervisor, which collects stacks first
            )

    def is_fresh(self) -> bool:
        """Alive, and not about to leave for idleness."""
        return self.process.poll() is None and time.monotonic() - self.used < IDLE_SECONDS * 0.9

    def last_words(self) -> str:
        self.errors.seek(0)
        return self.errors.read().decode(errors="replace").strip()[-2000:]

    def close(self) -> None:
        """Losing its connection makes it end its ranks and leave."""
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.process.kill()
        self.process.wait()
        self.errors.close()


_idle: list[Nursery] = []
_last_seeds: list[int] = []
_lock = threading.Lock()
atexit.register(lambda: close_idle())
os.register_at_fork(after_in_child=_idle.clear)


def pinned_hash_seed(environment: dict[str, str]) -> str:
    seed = environment.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() else ""


def _key(environment: dict[str, str]) -> tuple[object, ...]:
    loaded = {name: value for name, value in environment.items() if read_at_import(name)}
    paths = [os.path.abspath(path) for path in loaded.get("PYTHONPATH", "").split(os.pathsep) if path]
    return sorted(loaded.items()), paths, pinned_hash_seed(environment)


@contextmanager
def borrow(environment: dict[str, str], processes: int, cold: bool) -> Iterator[list[Nursery]]:
    """A nursery for each process. A hash seed is fixed at start-up, so no two processes share one."""
    warm = not cold and processes <= MOST_WARM_RANKS and sys.platform == "linux"
    pinned = pinned_hash_seed(environment)
    needed = 1 if pinned else max(2, processes) if warm else processes
    with _lock:
        _close([nursery for nursery in _idle if not nursery.is_fresh()])
        taken = [nursery for nursery in _idle if warm and nursery.key == _key(environment)][:needed]
        _idle[:] = [nursery for nursery in _idle if nursery not in taken]
        taken += [Nursery(environment, warm) for _ in range(needed - len(taken))]
        lent = taken * processes if pinned else _rotated(taken)[:processes]
        _last_seeds[:] = [nursery.hash_seed for nursery in lent]
    try:
        yield lent
    finally:
        with _lock:
            for nursery in taken:
                nursery.used = time.monotonic() if nursery in lent else nursery.used
            _idle.extend(taken)
            _close([nursery for nursery in taken if not nursery.reusable])
            _close(_idle[: -max(MOST_IDLE, needed)])


def _rotated(nurseries: list[Nursery]) -> list[Nursery]:
    """An order in which no rank gets the hash seed that it had last time."""
    previous = {seed: rank for rank, seed in enumerate(_last_seeds)}
    places: dict[int, Nursery] = {}
    for nursery in nurseries:
        if previous.get(nursery.hash_seed, len(nurseries)) < len(nurseries):
            places[(previous[nursery.hash_seed] + 1) % len(nurseries)] = nursery
    rest = iter([nursery for nursery in nurseries if nursery not in places.values()])
    return [places.get(rank) or next(rest) for rank in range(len(nurseries))]


def _close(nurseries: list[Nursery]) -> None:
    for nursery in nurseries:
        _idle.remove(nursery)
        nursery.close()


def close_idle() -> None:
    with _lock:
        for nursery in _idle:  # none has a child, so there is nothing to wind up
            nursery.process.kill()
        _close(list(_idle))
