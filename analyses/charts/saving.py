"""Charts that carry the answers that they show, and put them in any PNG that they are saved as."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import altair as alt

from featurestore.history.answer import with_answers

_KEY = "featurestore"


class _Carrying:
    def save(self: Any, fp: Any, format: str | None = None, *arguments: Any, **options: Any) -> None:
        """As Altair's, but a PNG also holds the query and its numbers, for `featurestore replay`."""
        save, is_path = super().save, isinstance(fp, str | Path)  # type: ignore[misc]
        answers = self.usermeta.get(_KEY) if isinstance(self.usermeta, dict) else None
        if not answers or (format or (is_path and Path(fp).suffix[1:])) != "png":
            return save(fp, format, *arguments, **options)
        save(image := io.BytesIO(), "png", *arguments, **options)
        (Path(fp).write_bytes if is_path else fp.write)(with_answers(image.getvalue(), answers))


class Chart(_Carrying, alt.Chart): ...


class LayerChart(_Carrying, alt.LayerChart): ...


class HConcatChart(_Carrying, alt.HConcatChart): ...


class VConcatChart(_Carrying, alt.VConcatChart): ...


class ConcatChart(_Carrying, alt.ConcatChart): ...


class FacetChart(_Carrying, alt.FacetChart): ...


_CARRYING = {kind.__name__: kind for kind in _Carrying.__subclasses__()}


def carrying(chart: Any, answers: Sequence[dict[str, Any]]) -> Any:
    """They travel as one text, which Altair neither validates nor walks."""
    chart = chart.copy(deep=False)
    chart.usermeta = {_KEY: json.dumps({"answers": list(answers)}, separators=(",", ":"))}
    object.__setattr__(chart, "__class__", _CARRYING[type(chart).__name__])
    return chart


def rendered(chart: Any, format: str, svg: str | None = None) -> bytes:
    """As json (Vega-Lite), svg, pdf or png. `svg` is the chart's, if that is already drawn."""
    import vl_convert

    if svg is None:
        spec = chart.to_dict(validate=False)
        del spec["usermeta"]
        if format == "json":
            return json.dumps(spec, allow_nan=False).encode()
        svg = vl_convert.vegalite_to_svg(spec)
    if format == "png":
        return with_answers(vl_convert.svg_to_png(svg, ppi=216), chart.usermeta[_KEY])
    return svg.encode() if format == "svg" else vl_convert.svg_to_pdf(svg)
