"""The reproducibility report: `check` at each world size, as one page and as JSON.

notebooks/report.ipynb calls this, and `ddpkit report` runs that notebook (see executing.py).
"""

import json
import shlex
import subprocess
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..api.check import Options, investigate, prepare
from ..api.verdict import Report, check_writable
from ..launching.job import Job
from ..records import store
from ..records.errors import BadInput, writing
from ..views import page
from ..views.live import check_view

WORST_FIRST = ("faulty", "inconclusive", "ok")


@dataclass
class Plan:
    """The notebook's parameters. Without `world_sizes` the script starts its ranks itself."""

    script: str
    args: list[str]
    world_sizes: list[int] | None
    repeats: int
    steps: int
    timeout: float | None
    on_cpu: bool
    cold: bool
    save: str | None
    html_file: str | None
    json_file: str | None
    in_place: bool = False
    verbose: bool = False
    ignore: list[str] = field(default_factory=list)

    @property
    def options(self) -> Options:
        return Options(self.repeats, self.steps, self.on_cpu, self.in_place, self.verbose, self.ignore)

    def jobs(self) -> list[Job]:
        """A job for each world size. Whatever would be refused later is refused here, before any runs."""
        if (
            self.html_file
            and self.json_file
            and Path(self.html_file).resolve() == Path(self.json_file).resolve()
        ):
            raise BadInput(f"the page and the JSON cannot both be written to {self.html_file}")
        options = {"args": self.args, "timeout": self.timeout, "cold": self.cold}
        sizes: list[int | None] = [*dict.fromkeys(self.world_sizes)] if self.world_sizes else [None]
        jobs = [prepare(self.script, self.options, {**options, "world_size": size}) for size in sizes]
        for file in (self.html_file, self.json_file):
            check_writable(Path(file) if file else None, jobs[0].script)
        for folder in filter(None, map(self.folder_for, jobs)):
            store.numbered_runs(folder)
        return jobs

    def folder_for(self, job: Job) -> Path | None:
        several = len(set(self.world_sizes or ())) > 1
        return Path(self.save, f"world-size-{job.world_size}" * several) if self.save else None

    @property
    def command(self) -> str:
        words = ["ddpkit", "report", "-o", Path(self.html_file or "report.html").name]
        words += ["--world-sizes", ",".join(map(str, self.world_sizes))] if self.world_sizes else []
        words += ["--repeats", str(self.repeats), "--steps", str(self.steps)]
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout else []
        words += ["--on-cpu"] * self.on_cpu + ["--cold"] * self.cold
        words += ["--in-place"] if self.in_place else []
        for kind in self.ignore:
            words += ["--ignore", kind]
        job = self.jobs()[0]
        if job.is_command and not self.script.startswith("-m "):
            words.append("--")
        return shlex.join([*words, *job.typed])


class Evidence:
    """Runs a plan's checks and holds their outcome. It displays as the report."""

    def __init__(self, plan: Plan) -> None:
        jobs = plan.jobs()
        self.plan = plan
        self.source = {
            "script": str(jobs[0].script or plan.script) if jobs[0].is_command else plan.script,
            "sha256": jobs[0].info.sha256,
            "git commit": _commit_of(jobs[0].script) if jobs[0].script else None,
            "checked": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "ddpkit": version("ddpkit"),
        }
        self.reports: list[Report] = []
        for job in jobs:
            with check_view(plan.verbose) as view:
                self.reports.append(investigate(job, plan.options, view))
            if folder := plan.folder_for(job):
                with writing(folder):
                    self.reports[-1].save_runs(folder)
        self._worst = min(self.reports, key=lambda report: WORST_FIRST.index(report.verdict))
        self._sections = [_section(report) for report in self.reports]

    @property
    def verdict(self) -> str:
        return self._worst.verdict

    def to_dict(self) -> dict[str, Any]:
        """`check`'s JSON for the world size that fared worst, with each one's under `world_sizes`."""
        each = [{**report.to_dict(), "summary": report.summary} for report in self.reports]
        return {
            **self._worst.to_dict(),
            "command": self.plan.command,
            "source": self.source,
            "world_sizes": each,
        }

    def write(self) -> None:
        """Write the files that the plan names."""
        if self.plan.html_file:
            whole = page.page(f"{self.verdict}: {self.plan.script}", self._body)
            with writing(self.plan.html_file):
                Path(self.plan.html_file).write_text(whole, encoding="utf-8")
        if self.plan.json_file:
            text = json.dumps(self.to_dict(), indent=2) + "\n"
            with writing(self.plan.json_file):
                Path(self.plan.json_file).write_text(text, encoding="utf-8")

    @cached_property
    def _body(self) -> str:
        return page.body(self.verdict, self._sections, self.source, self.plan.command)

    def _repr_html_(self) -> str:
        return self._body

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.reports))


def _section(report: Report) -> page.Section:
    repeats = [run._recording for run in report.runs[: report.coverage["runs"]]]
    return page.Section(
        report.verdict, report.summary, report.rows, report.findings, repeats, report.files.lines()
    )


def _commit_of(script: Path) -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(script.absolute().parent), *words]
        return (
            subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace").strip()
        )

    try:
        commit = git("rev-parse", "HEAD")
        if not git("ls-files", "--", script.name):
            return f"{commit}, which does not hold the script"
        return commit + ", with uncommitted changes" * bool(
            git("status", "--porcelain", "--untracked-files=no")
        )
    except (OSError, subprocess.CalledProcessError):  # no git, or no repository
        return None
