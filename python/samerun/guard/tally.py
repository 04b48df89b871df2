"""What one step has computed twice."""

import json
from dataclasses import asdict, dataclass, field


@dataclass
class Tally:
    """Its fields are those of the log."""

    recomputed: int = 0
    audited: int = 0
    unaudited: int = 0
    unrepeatable: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    mismatch: dict[str, object] | None = None

    def report(self, steps_ago: int = 0, **mismatch: str | None) -> None:
        """Only the first counts, since later ones may follow from it."""
        if self.mismatch is None or steps_ago > 0:
            self.mismatch = {"steps_ago": steps_ago, **mismatch}

    def to_json(self) -> str | None:
        return None if self == Tally() else json.dumps(asdict(self))
