"""Every Python that a test starts runs this. Collecting garbage slows importing torch, and leaving."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
