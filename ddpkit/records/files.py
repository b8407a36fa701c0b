"""What became of the files that a check's job wrote to."""

from dataclasses import dataclass, field

from .finding import listed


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
            lines.append(f"put back as before the check: {listed(self.put_back)}")
        if self.moved:
            lines.append(f"moved to {self.moved_to}, so that no run resumes from it: {listed(self.moved)}")
        if self.stayed:
            lines.append(f"new, and left in place: {listed(self.stayed)}")
        return lines + self.warnings
