"""What a report is to check, and where it goes: the parameters of notebooks/report.ipynb."""

import shlex
from collections.abc import MutableMapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..experiments.options import Options, prepare
from ..launching.job import MOST_RANKS, Job
from ..notebook import parameters as rule
from ..notebook.files import NOTEBOOKS
from ..records import store
from ..records.errors import BadInput, check_writable

RULES = {
    "script": rule.optional(rule.text),
    "args": rule.words,
    "world_sizes": rule.optional(rule.list_of(rule.whole(1, MOST_RANKS))),
    "repeats": rule.whole(1),
    "steps": rule.whole(0),
    "timeout": rule.optional(rule.number(0)),
    "on_cpu": rule.flag,
    "cold": rule.flag,
    "in_place": rule.flag,
    "verbose": rule.flag,
    "ignore": rule.words,
    "resume": rule.flag,
    "resume_args": rule.words,
    "scale": rule.flag,
    "save": rule.optional(rule.text),
    "html_file": rule.optional(rule.text),
    "json_file": rule.optional(rule.text),
}
# Released copies of the notebook do not set these.
LATER_PARAMETERS = {"resume": False, "resume_args": "", "scale": False}
# The command which repeats a report must have these too.
SWITCHES = ("on_cpu", "cold", "in_place", "resume", "scale")


@dataclass
class Plan:
    """Without `world_sizes` the script starts its ranks itself. New fields need a default."""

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
    resume: bool = False
    resume_args: list[str] = field(default_factory=list)
    scale: bool = False

    @classmethod
    def from_notebook(cls, namespace: MutableMapping[str, Any]) -> "Plan":
        """Check the notebook's parameters, as papermill or a person typed them."""
        for name, default in LATER_PARAMETERS.items():
            namespace.setdefault(name, default)
        rule.validate(namespace, **RULES)
        plan = cls(**{name: namespace[name] for name in RULES})
        if namespace["script"] is None:
            plan.script = str(NOTEBOOKS / "report_example.py")
            plan.world_sizes = plan.world_sizes or [2]
        return plan

    @property
    def options(self) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})

    def jobs(self) -> list[Job]:
        """A job for each world size. Whatever would be refused later is refused here, before any runs."""
        launching = {"args": self.args, "timeout": self.timeout, "cold": self.cold}
        sizes: list[int | None] = [*dict.fromkeys(self.world_sizes)] if self.world_sizes else [None]
        jobs = [prepare(self.script, self.options, {**launching, "world_size": size}) for size in sizes]
        outputs = [Path(file) for file in (self.html_file, self.json_file) if file]
        for output in outputs:
            check_writable(output, jobs[0].script)
        if len({output.resolve() for output in outputs}) < len(outputs):
            raise BadInput(f"the page and the JSON cannot both be written to {self.html_file}")
        for folder in filter(None, map(self.folder_for, jobs)):
            store.numbered_runs(folder)
        return jobs

    def folder_for(self, job: Job) -> Path | None:
        if not self.save:
            return None
        has_several = len(set(self.world_sizes or ())) > 1
        return Path(self.save, f"world-size-{job.world_size}") if has_several else Path(self.save)

    def command(self, job: Job) -> str:
        """The command line that makes this report again."""
        words = ["ddpkit", "report", "-o", Path(self.html_file or "report.html").name]
        if self.world_sizes:
            words += ["--world-sizes", ",".join(map(str, self.world_sizes))]
        words += ["--repeats", str(self.repeats), "--steps", str(self.steps)]
        if self.timeout:
            words += ["--timeout", f"{self.timeout:g}"]
        words += ["--" + name.replace("_", "-") for name in SWITCHES if getattr(self, name)]
        if self.resume_args:
            words.append(f"--resume-args={shlex.join(self.resume_args)}")
        for kind in self.ignore:
            words += ["--ignore", kind]
        if job.is_command and not self.script.startswith("-m "):
            words.append("--")
        return shlex.join([*words, *job.typed])
