"""Everything that touches a model: reading its states, the logit lens, scoring new text, and steering."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
