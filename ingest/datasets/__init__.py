"""The built-in datasets. All are seeded, and in all of them label 1 is an error."""

from __future__ import annotations

from ingest.datasets.arithmetic import arithmetic, cot_chains
from ingest.datasets.capitals import capitals
from ingest.datasets.logic import logic_chains

# Each takes the number of chains and a seed. `cot_generated` needs the model, and lives in `generated`.
GENERATORS = {
    "cot_chains": (cot_chains, 400),
    "arithmetic": (arithmetic, 600),
    "capitals": (capitals, 360),
    "logic_chains": (logic_chains, 400),
}
GENERATED = "cot_generated"
NAMES = (*GENERATORS, GENERATED)
