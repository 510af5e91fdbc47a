"""What running a query again found."""

from typing import Any

from pydantic import Field

from analyses.results.base import Record
from featurestore.utils.display import columns_text, visible

_SHOWN = 10


class Replay(Record):
    """The result of `replay`."""

    matches: bool = Field(description="Whether every recorded number came out again.")
    n_questions: int = Field(description="How many queries were run again. A study's chart may hold several.")
    n_numbers: int = Field(description="How many numbers were compared.")
    largest_difference: float = Field(description="Between a recorded number and its new value.")
    differences: list[dict[str, Any]] = Field(
        description="The `field`, `recorded` and `replayed` value of each number that does not match."
    )
    changes: list[str] = Field(description="The data, probes and library versions that are not as they were.")

    def __bool__(self) -> bool:
        return self.matches

    def to_dict(self) -> dict[str, Any]:
        """As `--json` and HTTP give it."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        asked = f"{self.n_numbers} numbers" + (
            f" of {self.n_questions} queries" if self.n_questions > 1 else ""
        )
        if self.matches:
            how = f"to within {self.largest_difference:.0e}" if self.largest_difference else "exactly"
            lines = [f"The numbers match: all {asked} came out again, {how}."]
        else:
            rows = [list(item.values()) for item in self.differences[:_SHOWN]]
            lines = [
                f"The numbers differ, in {len(self.differences)} places among {asked}.",
                columns_text(["field", "recorded", "replayed"], rows, digits=6),
                *(["--json lists the rest."] if len(self.differences) > _SHOWN else []),
            ]
        return "\n".join([*lines, *map(visible, self.changes or ["It read the same data as before."])])

    __repr__ = __str__
