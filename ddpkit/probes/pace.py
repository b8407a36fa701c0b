"""Where a rank's time goes from one step to the next: into stretches of its own work, and into waiting.

    step ── loader ── forward ── backward ── last all-reduce ┄┄ backward returns ── step
    └────────────── a stretch between each two ────────────┘   waiting          └──────┘

A thread looks at the stack now and then, which shows the lines within a stretch. All of this is on only in
the steps that schedule.py samples.
"""

import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..records.calls import Site
from . import clocks, groups, models, schedule, sites
from .internals import place_of
from .journal import journal
from .patching import Observation, observe

SECONDS_BETWEEN_LOOKS = 0.02
MOST_LOOKS = 25  # at one stretch in one step
FRAMES_OF_A_SPOT = 2
STEPS_WRITTEN_TOGETHER = 4  # which takes far less time than one by one
DIGITS = 6  # of a second


@dataclass
class Work:
    seconds: float = 0.0
    seen_at: list[Site] = field(default_factory=list)


@dataclass
class Timed:
    """One step."""

    number: int
    stretches: dict[tuple[Site, Site], Work] = field(default_factory=dict)
    waited: float = 0.0
    gpu_waits: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass
class Timer:
    thread: int  # the one that trains
    stopwatch: clocks.Stopwatch = field(default_factory=clocks.Stopwatch)
    step: Timed | None = None  # None while timing is off
    site: Site = ()  # where the current stretch began
    seen_at: list[Site] = field(default_factory=list)
    should_look: threading.Event = field(default_factory=threading.Event)
    gpu_wait_began: Any = None
    unwritten: deque[Timed] = field(default_factory=deque)


_timer: Timer | None = None


def install() -> None:
    observe(*place_of("next_batch"), _on_batch)
    observe(*place_of("broadcast_buffers"), _on_broadcast)
    observe(DistributedDataParallel, "forward", _on_forward)
    observe(torch.autograd, "backward", _on_backward)


def forget() -> None:
    global _timer
    _timer = None


def is_on() -> bool:
    return _timer is not None and _timer.step is not None


def worked_until(site: Site, in_backward: bool = False) -> None:
    """On a GPU the backward pass has a thread of its own. Other threads do not hold the training up."""
    if not (_timer and _timer.step) or not (in_backward or threading.get_ident() == _timer.thread):
        return
    work = _timer.step.stretches.setdefault((_timer.site, site), Work())
    work.seconds += _timer.stopwatch.lap()
    work.seen_at += _timer.seen_at[: MOST_LOOKS - len(work.seen_at)]
    _timer.site = site
    _look_afresh(_timer)


def wait_begins(site: Site) -> None:
    if _timer and threading.get_ident() == _timer.thread:
        worked_until(site)
        _timer.gpu_wait_began = clocks.gpu_time()


def call_begins(site: Site, in_backward: bool) -> None:
    """What follows the last collective of a backward pass is waiting, and any of them may be the last."""
    if not in_backward:
        wait_begins(site)
    elif _timer:
        worked_until(site, in_backward)
        _timer.gpu_wait_began = clocks.gpu_time()


def wait_ends() -> None:
    if not (_timer and _timer.step) or threading.get_ident() != _timer.thread:
        return
    _timer.step.waited += _timer.stopwatch.lap()
    began, _timer.gpu_wait_began = _timer.gpu_wait_began, None
    if began and (ended := clocks.gpu_time()) and ended.device == began.device:
        _timer.step.gpu_waits.append((began, ended))
    _look_afresh(_timer)


def after_step(site: Site) -> None:
    global _timer
    if not groups.joined:
        return
    if _timer is None:
        _timer = Timer(threading.get_ident())
        threading.Thread(target=_keep_looking, args=(_timer,), name="ddpkit-pace", daemon=True).start()
    worked_until(site)
    if _timer.step:
        _timer.unwritten.append(_timer.step)
    goes_on = schedule.is_sampled(schedule.steps_taken)
    if len(_timer.unwritten) >= STEPS_WRITTEN_TOGETHER or not goes_on:
        flush()
    _timer.step, _timer.site = None, site
    if goes_on:
        _timer.step = Timed(schedule.steps_taken + 1)
        _timer.stopwatch.lap()
        _look_afresh(_timer)


def flush() -> None:
    """Write the steps that their GPU is through with."""
    while _timer and _timer.unwritten:
        on_gpu = clocks.gpu_seconds(_timer.unwritten[0].gpu_waits)
        if on_gpu is None:
            return
        _write(_timer.unwritten.popleft(), on_gpu)


def _write(step: Timed, on_gpu: float) -> None:
    stretches = [
        [_spot(begins), _spot(ends), round(work.seconds, DIGITS), list(map(_spot, work.seen_at))]
        for (begins, ends), work in step.stretches.items()
    ]
    waits = {"waited": round(step.waited, DIGITS)}
    if on_gpu > step.waited:
        waits["stalled"] = round(on_gpu - step.waited, DIGITS)
    journal.write("pace", number=step.number, stretches=stretches, **waits)


def _spot(site: Site) -> int:
    """As a site, each new line would wake the survey of ops."""
    frames = site[:FRAMES_OF_A_SPOT]
    return journal.define("spot", ("spot", frames), lambda: {"frames": frames})


def _look_afresh(timer: Timer) -> None:
    timer.seen_at = []
    if not timer.should_look.is_set():
        timer.should_look.set()


def _keep_looking(timer: Timer) -> None:
    while timer.should_look.wait():
        time.sleep(SECONDS_BETWEEN_LOOKS)
        seen_at = timer.seen_at
        if timer.step is None or len(seen_at) >= MOST_LOOKS:
            timer.should_look.clear()
        elif site := sites.of_frame(sys._current_frames().get(timer.thread)):
            seen_at.append(site)


def _on_batch(iterator: Any) -> Observation:
    if is_on():
        site = sites.here()
        worked_until(site)
        yield
        worked_until(site)


def _on_forward(*args: Any, **kwargs: Any) -> Observation:
    if is_on():
        worked_until(sites.here())
    yield


def _on_broadcast(*args: Any, **kwargs: Any) -> Observation:
    """DDP waits for its buffers in C++."""
    yield
    wait_ends()


def _on_backward(*args: Any, **kwargs: Any) -> Observation:
    if not is_on() or models.in_nested_pass():
        return
    site, calls = sites.here(), journal.calls
    worked_until(site)
    yield
    if journal.calls > calls:
        wait_ends()
    else:
        worked_until(site)
