"""The guard of one check: it stands from before the first run until after the last."""

import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...probes import seccomp
from ...records.errors import BadInput
from ...records.files import FileChanges
from ...records.recording import Recording
from ..job import Job
from . import leftovers, unseen, vaults
from .keeping import Keeper, Unsafe
from .listening import Listener
from .originals import Originals
from .tidying import Tidier
from .trackers import offline_switches

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
HEARTBEAT_SECONDS = 0.1
LOOK_AROUND_SECONDS = 2.0  # between looks for other checks, which lists the working folder
IN_PLACE = "or pass --in-place (in_place=True in Python) to let the job change your files"
WITHOUT_KERNEL = (
    "This system cannot report file changes, so only those made by Python's own file functions, "
    "torch.save and safetensors can be undone; a shell command's cannot."
)


class Guard:
    def __init__(self, project: Path) -> None:
        self.alarm = threading.Event()  # set when a change had to be refused
        self.keeps_caches = True
        self._why_refused = ""
        self._vault = vaults.new_hidden_folder(project, vaults.PREFIX)
        vaults.claim(self._vault)
        self._originals = Originals(self._vault)
        self._keeper = Keeper(project, self._originals)
        self._tidier = Tidier(project, self._originals)
        self._lock = threading.Lock()
        self._last_beat = self._last_look = time.monotonic()
        self._last_run_was_plain = False
        self._first_step: float | None = None
        self._writes: list[unseen.Write] = []  # of the latest run
        self._listener = Listener(self._allows, self._show_life)

    @property
    def changes(self) -> FileChanges:
        return self._tidier.changes

    @property
    def has_caches(self) -> bool:
        return bool(self._tidier.caches)

    def stop_keeping_caches(self) -> None:
        self.keeps_caches = False
        self._tidier.caches.clear()

    def run(self, job: Job, start: Callable[[Job], Recording], is_plain: bool) -> Recording:
        """Run the job on the files as they were. A run that `is_plain` is the job as its owner runs it."""
        self._last_run_was_plain = False
        try:
            with self._lock:
                self._tidier.start_afresh()
        except OSError as error:
            raise BadInput(f"the check stopped, as it could not undo a run's changes: {error}") from None
        recording = self._watch(job, start)
        self._last_run_was_plain = is_plain and recording.info.outcome == "finished"
        self._first_step = leftovers.first_step_time(recording)
        if self.keeps_caches:
            new_paths = self._tidier.new_paths()
            self._tidier.caches = leftovers.prepared_data(new_paths, self._originals.changed_at, recording)
        return recording

    def restart(self, job: Job, start: Callable[[Job], Recording]) -> Recording:
        """Run the job on the files as the last run left them. What it reads first is no cache."""
        self._last_run_was_plain = False
        return self._watch(job, start)

    def _watch(self, job: Job, start: Callable[[Job], Recording]) -> Recording:
        settings = dataclasses.replace(
            job.settings,
            guard=self._listener.address,
            guarded_by="kernel" if seccomp.is_available() else "python",
        )
        env = {**offline_switches({**os.environ, **job.env}), **job.env}
        self._writes = []
        recording = start(dataclasses.replace(job, settings=settings, env=env))
        if self.alarm.is_set():
            raise BadInput(
                f"the check stopped before harming a file: {self._why_refused}; mend that, {IN_PLACE}"
            )
        if job.settings.resume:
            is_library_cache = leftovers.library_caches(Path(job.settings.started_in))
            writes = [write for write in self._writes if not is_library_cache(write.path)]
            unseen.add_saves(recording, writes, job.settings.started_in)
        return recording

    def _allows(self, action: seccomp.Action, paths: list[str]) -> bool:
        try:
            with self._lock:
                self._keeper.before(action, paths)
        except Unsafe as why:
            self._why_refused = self._why_refused or str(why)
            self.alarm.set()
        if action in ("write", "move"):
            self._writes.append(unseen.Write(time.time(), os.path.realpath(paths[-1])))
        return not self.alarm.is_set()

    def _show_life(self) -> None:
        now = time.monotonic()
        if now - self._last_beat > HEARTBEAT_SECONDS:
            self._last_beat = now
            with suppress(OSError):
                os.utime(self._vault / vaults.OWNER)
        if now - self._last_look > LOOK_AROUND_SECONDS:
            self._last_look = now
            self._keeper.refresh()

    def close(self) -> None:
        self._listener.close()
        try:
            self._tidier.finish(not self._last_run_was_plain, self._first_step, spared=set())
        except OSError as error:
            self.changes.warnings.append(_not_all_back(self._vault, error))
            with suppress(OSError):
                vaults.abandon(self._vault)


@contextmanager
def guarded(say: Callable[[str], None]) -> Iterator[Guard]:
    """Guard the files for a check in the working folder. If it ends early, `say` what became of them."""
    project = Path.cwd().resolve()
    recover(project, say)
    if not seccomp.is_available():
        say(WITHOUT_KERNEL)
    with _signals_put_off() as signals:
        try:
            guard = Guard(project)
        except OSError as error:
            raise BadInput(
                f"there is nowhere to keep your files safe ({error}); mend that, {IN_PLACE}"
            ) from None
        ended_early = True
        try:
            signals.interrupt_now()
            yield guard
            ended_early = False
        finally:
            signals.interrupts = False
            guard.close()
            if ended_early and guard.changes.lines():
                say("\n".join(guard.changes.lines()))


def recover(project: Path, say: Callable[[str], None]) -> None:
    """Finish what checks that were killed here left undone."""
    for vault in filter(vaults.is_abandoned, vaults.vaults_of(project)):
        tidier = Tidier(project, Originals(vault))
        try:
            died = vaults.last_sign_of_life(vault)
            tidier.finish_for_a_killed_check(died)
        except OSError as error:
            raise BadInput(_not_all_back(vault, error)) from None
        if lines := tidier.changes.lines():
            say("\n".join(["An earlier check here was killed before it could tidy up.", *lines]))


def _not_all_back(vault: Path, error: OSError) -> str:
    return (
        f"not every file could be put back ({error}); "
        f"the originals are safe in {vault}, and the next check here tries again"
    )


class _Signals:
    """The first signal interrupts the job. All of them wait until the files are back."""

    def __init__(self) -> None:
        self.interrupts = False
        self.received: list[int] = []

    def handle(self, number: int, frame: Any) -> None:
        self.received.append(number)
        if self.interrupts:
            self.interrupt_now()

    def interrupt_now(self) -> None:
        self.interrupts = not self.received
        if self.received:
            raise KeyboardInterrupt


@contextmanager
def _signals_put_off() -> Iterator[_Signals]:
    signals = _Signals()
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        heeded = [
            number for number in ENDING_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)
        ]
        handlers = {number: signal.signal(number, signals.handle) for number in heeded}
    try:
        yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if signals.received:
            signal.raise_signal(signals.received[0])
