# The package's public names. Each is imported on first use.

from .errors import (
    Caution as Caution,
    ConflictError as ConflictError,
    DamageError as DamageError,
    FeatureStoreError as FeatureStoreError,
    FeatureStoreWarning as FeatureStoreWarning,
    InputError as InputError,
    LimitError as LimitError,
    NotFoundError as NotFoundError,
)
from .opening import open as open
from .probes import Probes as Probes, SavedProbe as SavedProbe
from .probes.scorer import RunningScore as RunningScore, Trace as Trace
from .remote.store import RemoteStore as RemoteStore
from .selection import Selection as Selection
from .store import Store as Store
from .writing.maintenance import Damage as Damage, Garbage as Garbage
from .writing.relabelling import RelabelResult as RelabelResult

__version__: str
