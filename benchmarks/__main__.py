import os
import sys
from importlib import import_module

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DO_NOT_TRACK"):
    os.environ[variable] = "1"

BENCHMARK_NAMES = (
    "guard",
    "serve",
    "worker",
    "latency",
    "fleet",
    "scale",
    "growth",
    "formats",
    "replay",
    "calibration",
    "screen",
    "drift",
    "quality",
    "comparison",
    "retraining",
    "steady",
    "faults",
)
for name in sys.argv[1:] or BENCHMARK_NAMES:
    if name not in BENCHMARK_NAMES:
        sys.exit(f"Unknown benchmark {name!r}. Choose from: {', '.join(BENCHMARK_NAMES)}")
    module = import_module(f"benchmarks.{name}")
    print(f"\n{module.__doc__}\n", flush=True)
    module.main()
