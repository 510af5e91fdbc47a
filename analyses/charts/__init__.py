"""Tables in, Altair charts out. One definition serves the notebook, the explorer, PNG and PDF.

Altair is slow to import, so that waits until a chart is drawn.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
