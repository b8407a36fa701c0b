"""Showing a job while it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..diagnosis.single_run import Standing
from ..records.finding import Finding
from ..records.recording import Recording


class LiveView:
    def update(self, recording: Recording, standing: Standing) -> None: ...

    def finish(self, recording: Recording, findings: list[Finding]) -> None: ...


class CheckView:
    def say(self, message: str) -> None:
        print(message, file=sys.stderr)

    def begin(self, title: str) -> None:
        print(title, file=sys.stderr)

    def update(self, recording: Recording, standing: Standing) -> None: ...

    def interrupted(self, findings: list[Finding]) -> None: ...


@contextmanager
def live_view() -> Iterator[LiveView]:
    yield LiveView()


@contextmanager
def check_view() -> Iterator[CheckView]:
    yield CheckView()
