"""Probe queries, answered from a store or by its server.

>>> analyses.auc(store, layer=27, train="final", test="answer").auc
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
