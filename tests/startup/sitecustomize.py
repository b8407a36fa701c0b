"""Every Python that a test starts runs this. Collecting garbage less often makes importing torch faster."""

import gc

gc.set_threshold(500_000)
