"""What became of the files that a check's job wrote to."""

from dataclasses import dataclass, field

MOST_NAMES = 4


@dataclass
class FileChanges:
    """Paths are relative to the working folder where they lie in it. The fields are those of the JSON."""

    put_back: list[str] = field(default_factory=list)  # existed before, and are as they were again
    stayed: list[str] = field(default_factory=list)  # new, and where the last run left them
    moved: list[str] = field(default_factory=list)  # new checkpoints, now under `moved_to`
    moved_to: str | None = None
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        lines = []
        if self.put_back:
            lines.append(f"put back as before the check: {_listed(self.put_back)}")
        if self.moved:
            lines.append(f"moved to {self.moved_to}, so that no run resumes from it: {_listed(self.moved)}")
        if self.stayed:
            lines.append(f"new, and left in place: {_listed(self.stayed)}")
        return lines + self.warnings


def _listed(paths: list[str]) -> str:
    shown = ", ".join(paths[:MOST_NAMES])
    if len(paths) > MOST_NAMES:
        return f"{shown} and {len(paths) - MOST_NAMES:,} more"
    return shown
