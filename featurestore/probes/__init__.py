"""Saved probes: their files, a store's collection of them, and which states they may score."""

from featurestore.probes.collection import Probes
from featurestore.probes.saved_probe import SavedProbe

__all__ = ["Probes", "SavedProbe"]
