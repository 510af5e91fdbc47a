"""A store of a language model's hidden states, with a catalog of what each one is.

>>> store = featurestore.open("store")
>>> store.select("final").array(layer=27)
"""

import lazy_loader

from featurestore import errors as errors
from featurestore.utils.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
