"""The kinds of probe.

To add one, write a module here that defines `FAMILIES`, and add its name to `featurestore.query.PROBES`.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from analyses.probes.training import Family


def family_of(probe: Any) -> Family:
    """From one of `PROBES`, or a scikit-learn estimator."""
    if not isinstance(probe, str):
        return import_module("analyses.probes.classifier").family(probe)  # scikit-learn is slow to import
    modules = (import_module(module.name) for module in iter_modules(__path__, f"{__name__}."))
    return next(module.FAMILIES[probe] for module in modules if probe in module.FAMILIES)
