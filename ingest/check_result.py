"""What `ingest check` found, for programs and terminals."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from featurestore.utils.display import human_bytes, text_table


@dataclass(frozen=True)
class Check:
    """`error` is relative to the plain pass. A layout that the model cannot take is `not used`, and no failure."""

    name: str
    status: Literal["passed", "failed", "not used"]
    error: float | None = None
    tolerance: float | None = None
    note: str = ""


@dataclass(frozen=True)
class CheckResult:
    """What `check` found. Rates of states are in bytes of float32."""

    ok: bool
    model: str
    device: str
    dtype: str
    attention: str
    versions: dict[str, str]
    checks: list[Check]
    tokens_per_second: float
    plain_tokens_per_second: float
    flops: float  # of the decoder layers' weights, on distinct prefixes
    matrix_product_flops: float
    share_of_matrix_product: float
    states_bytes_per_second: float
    writer_bytes_per_second: float | None  # None if the states are not finite
    peak_memory_bytes: int
    peak_device_memory_bytes: int | None

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return asdict(self)

    def __repr__(self) -> str:
        def brief(value: float | None) -> str | None:
            return None if value is None else f"{value:.1e}"

        rows = [
            {**asdict(one), "error": brief(one.error), "tolerance": brief(one.tolerance)}
            for one in self.checks
        ]
        on_device = self.peak_device_memory_bytes
        lines = [
            f"{self.model}, in {self.dtype} with {self.attention} attention, on {self.device}",
            ", ".join(f"{name} {number}" for name, number in self.versions.items()),
            "",
            text_table(rows),
            "",
            f"Forward pass  {self.tokens_per_second:,.0f} tokens/s; a plain transformers loop does "
            f"{self.plain_tokens_per_second:,.0f}",
            f"Arithmetic    {self.flops / 1e9:,.0f} GFLOP/s, {self.share_of_matrix_product:.0%} of a large matrix "
            f"product's {self.matrix_product_flops / 1e9:,.0f}",
            f"Writer        {human_bytes(self.writer_bytes_per_second or 0)}/s of states; this model yields "
            f"{human_bytes(self.states_bytes_per_second)}/s",
            f"Peak memory   {human_bytes(self.peak_memory_bytes)}"
            + ("" if on_device is None else f", and {human_bytes(on_device)} on the GPU"),
            "",
            "Every check passed." if self.ok else "A check failed. Try another --dtype or --attention.",
        ]
        return "\n".join(lines)
