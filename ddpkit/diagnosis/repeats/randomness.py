"""unseeded-rng and hash-order: what two runs drew from, or iterated over, that was not the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...records.events import Draw, Event, Ordering, Seed
from ...records.finding import Finding, Location, few, name_ranks
from ...records.process import Process
from ...records.recording import Recording
from ..passes import where

# generator -> its name in a sentence, and how to seed it
GENERATORS = {
    "torch": ("torch's CPU generator", "torch.manual_seed(seed)"),
    "torch.cuda": ("torch's CUDA generator", "torch.manual_seed(seed)"),
    "numpy.random": ("NumPy's global generator", "np.random.seed(seed)"),
    "random": ("Python's random module", "random.seed(seed)"),
    "numpy.random.Generator": ("a NumPy Generator object", "np.random.default_rng(seed)"),
    "numpy.random.RandomState": (
        "a NumPy RandomState or bit generator object",
        "np.random.RandomState(seed)",
    ),
    "random.Random": ("a random.Random object", "random.Random(seed)"),
    "torch.Generator": ("a torch.Generator object", "generator.manual_seed(seed)"),
}
REASONS = {
    "never": "was never seeded",
    "parent": "was seeded only in the parent process, and each rank is a new interpreter",
    "late": "was drawn from before it was seeded",
    "no seed": "was given no seed, so it took one from the operating system",
    "clock": "was seeded from the clock",
    "varying": "got another seed in each run",
}


@dataclass
class Suspect:
    """A generator that was drawn from, and started from another state in each run."""

    recording: Recording
    process: Process
    draw: Event

    @property
    def generator(self) -> str:
        return str(self.draw.generator)

    @property
    def key(self) -> list[Any]:
        return stream_key(self.draw)

    @property
    def owner(self) -> Process:
        """The process itself, or for a loader worker the rank that it serves."""
        served = self.process.start.parent if self.process.start.role == "worker" else None
        return next((process for process in self.recording.processes if process.name == served), self.process)

    def seed_calls(self, process: Process | None, generator: str = "") -> list[Event]:
        events = process.all(Seed) if process else []
        return [event for event in events if event.generator == (generator or self.generator) and event.site]

    @property
    def reason(self) -> str:
        if not self.draw.seeded_at:
            return (
                "late"
                if self.seed_calls(self.process)
                else "parent"
                if self.seed_calls(self.recording.parent)
                else "never"
            )
        seed, now = self.draw.seed, self.process.start.time
        if seed is None:
            return "no seed"
        is_time = isinstance(seed, int | float) and any(
            abs(seed / 1000**power - now) < 86400 for power in range(4)
        )
        return "clock" if is_time else "varying"


def stream_key(draw: Event) -> list[Any]:
    """The generator and the line that seeded it: how a remedy names a stream."""
    return [draw.generator, *(draw.seeded_at[0][:2] if draw.seeded_at else (None, None))]


def _draws(recording: Recording) -> Iterator[tuple[Any, Suspect]]:
    """Parents before their children, since a child's seeds and data may come from them."""
    ranks = [process for ranks in recording.rounds for process in ranks.values()]
    places: list[tuple[Any, Process]] = [("parent", recording.parent)] if recording.parent else []
    places += [(process.rank, process) for process in ranks]
    places += [((p.rank, "worker"), worker) for p in ranks for worker in recording.workers_of(p)]
    for place, process in places:
        for draw in process.all(Draw):
            yield place, Suspect(recording, process, draw)


def suspects(a: Recording, b: Recording, unsure: bool = False) -> list[Suspect]:
    """With `unsure`, end with those that only an experiment can tell from seeded ones."""
    found = []
    for ours, theirs in ((a, b), (b, a)):
        others = list(_draws(theirs))
        states = {(place, other.generator, other.draw.state) for place, other in others}
        streams = [(place, other.key) for place, other in others]
        for place, suspect in _draws(ours):
            comparable = (place, suspect.key) in streams or suspect.reason != "varying"
            if comparable and (place, suspect.generator, suspect.draw.state) not in states:
                found.append(suspect)
    sure = [suspect for suspect in found if not suspect.draw.unsure]
    return sure + [suspect for suspect in found if unsure and suspect.draw.unsure]


def with_its_line(suspect: Suspect, traced: Recording) -> Suspect:
    """The same stream in a run that followed the user's lines, and so knows which one drew first."""
    return next(
        (other for _, other in _draws(traced) if other.key == suspect.key and other.draw.site), suspect
    )


def unseeded(group: list[Suspect]) -> Finding:
    """One finding for generators that went wrong in the same way."""
    first = group[0]
    names = list(dict.fromkeys(GENERATORS[suspect.generator][0] for suspect in group))
    reason = REASONS[first.reason]
    reason = reason.replace("was", "were").replace(" it ", " they ") if len(names) > 1 else reason
    finding = Finding("unseeded-rng", "error", f"the runs differ because {' and '.join(names)} {reason}")
    owners = [other.owner.rank for _, other in _draws(first.recording) if other.key == first.key]
    finding.ranks = sorted({rank for rank in owners if rank is not None})
    for suspect in group:
        _add_evidence(finding, suspect)
    finding.locations = few(finding.locations)
    calls = " and ".join(dict.fromkeys(GENERATORS[suspect.generator][1] for suspect in group))
    if first.draw.seeded_at:
        finding.help = f"use a seed that is the same in every run: {calls} (lesson 01)"
    else:
        finding.help = (
            f"call {calls} inside each rank, before the first draw; "
            "ddpkit.seed_everything(seed) seeds all the global generators (lesson 01)"
        )
    return finding


def _add_evidence(finding: Finding, suspect: Suspect) -> None:
    process, draw, parent = suspect.process, suspect.draw, suspect.recording.parent
    located, in_worker = suspect.owner, suspect.owner is not process
    if draw.site:
        finding.locations += located.locate(draw.site)
        inside = ", inside a loader worker" * in_worker
        finding.notes.append(
            f"{where(draw.site)} is the first to draw from {GENERATORS[suspect.generator][0]}{inside}"
        )
    finding.locations += located.locate(draw.seeded_at)
    seeder = {"late": process, "parent": parent}.get(suspect.reason)
    for seed in suspect.seed_calls(seeder)[:1]:
        finding.locations += seeder.locate(seed.site) if seeder else []
        fault = "comes too late" if suspect.reason == "late" else "runs in the parent process"
        finding.notes.append(f"the seed call at {where(seed.site)} {fault}")
    others = [other for other in suspect.recording.ranks.values() if suspect.seed_calls(other)]
    if suspect.reason == "never" and others:
        seed = suspect.seed_calls(others[0])[0]
        finding.locations += others[0].locate(seed.site)
        finding.notes.append(f"{where(seed.site)} seeds it on {name_ranks(p.rank or 0 for p in others)} only")
    elif suspect.generator == "torch" and suspect.reason == "never":
        for seed in suspect.seed_calls(process, "torch.cuda")[:1]:
            finding.locations += process.locate(seed.site)
            finding.notes.append(f"{where(seed.site)} seeds only the CUDA generator")


def hash_order(a: Recording, b: Recording, entered_at: list[Location]) -> Finding:
    headline = "the runs differ because strings hash differently in each process"
    finding = Finding("hash-order", "error", headline, list(a.ranks))
    for process, twin in [(a.parent, b.parent), *zip(a.ranks.values(), b.ranks.values())]:
        if process is None or twin is None:
            continue
        orders = {(event.unordered, event.ordered) for event in twin.all(Ordering)}
        contents = {unordered for unordered, _ in orders}
        changed = [
            e
            for e in process.all(Ordering)
            if e.unordered in contents and (e.unordered, e.ordered) not in orders
        ]
        if changed and not finding.locations:
            finding.locations = process.locate(changed[0].site)
            finding.notes.append(
                f"{where(changed[0].site)} gave the same strings in another order; "
                "each rank gets its own order too"
            )
    finding.locations = list(dict.fromkeys(finding.locations + entered_at))
    finding.help = (
        "sort a set before using its order, and use zlib.crc32 in place of hash(); "
        "setting PYTHONHASHSEED inside the script is too late"
    )
    return finding
