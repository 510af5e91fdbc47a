"""The result of `project`."""

from typing import Any

import pyarrow as pa
from pydantic import Field

from analyses import charts
from analyses.results.base import Record, Result, Table


class Axes(Record):
    """What `x` and `y` are at one layer."""

    layer: int
    x: str
    y: str
    x_share: float = Field(description="Of the variance of the rows that are drawn, along this direction.")
    y_share: float


class ProjectResult(Result):
    """The result of `project`. Its `table` is `points`."""

    axes: list[Axes]
    color: str | None = Field(description="What the column `color` of the points holds, if anything.")
    shape: str | None
    points: Table = Field(
        description="For each row and layer: dataset, row, x, y, label, text, extra and more."
    )

    @property
    def table(self) -> pa.Table:
        """The points as an Arrow table."""
        return self.points

    def _rows(self) -> list[dict[str, Any]]:
        count = len(self.points) // len(self.axes)
        return [{"layer": panel.layer, "points": count, "x": panel.x, "y": panel.y} for panel in self.axes]

    def _remarks(self) -> list[str]:
        return ["To see the points, use --plot FILE or --json; in Python, .plot() or .to_pandas()."]

    def _chart(self) -> Any:
        titles = {"color": self.color, "shape": self.shape}
        return charts.projection(self.points.to_pylist(), [panel.model_dump() for panel in self.axes], titles)
