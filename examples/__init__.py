"""Example systems that use trimtab's public API. See docs/examples.md."""

import os

# The arrays are small, so extra threads only add overhead. This must be set before numpy is imported.
for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(_variable, "1")
