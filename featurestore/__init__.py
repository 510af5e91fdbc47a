"""A store of a language model's hidden states, with a catalog of what each one is.

>>> store = featurestore.open("store")
>>> store.select("final").array(layer=27)
"""

from typing import TYPE_CHECKING

from featurestore.errors import (
    ConflictError,
    DamageError,
    FeatureStoreError,
    FeatureStoreWarning,
    InputError,
    LimitError,
    NotFoundError,
)
from featurestore.utils.lazy import lazy_names
from featurestore.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from featurestore.opening import open
    from featurestore.probes import Probes, SavedProbe
    from featurestore.remote import RemoteStore
    from featurestore.selection import Selection
    from featurestore.store import Store
    from featurestore.writing.relabelling import RelabelResult

__all__ = [
    "ConflictError",
    "DamageError",
    "FeatureStoreError",
    "FeatureStoreWarning",
    "InputError",
    "LimitError",
    "NotFoundError",
    "Probes",
    "RelabelResult",
    "RemoteStore",
    "SavedProbe",
    "Selection",
    "Store",
    "open",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    open="opening",
    Probes="probes",
    RelabelResult="writing.relabelling",
    RemoteStore="remote",
    SavedProbe="probes",
    Selection="selection",
    Store="store",
)
