"""trimtab decides which of a model's predictions a service can trust, and recalibrates as the data changes."""

# Lazy, so that `trimtab --help` does not import numpy, and a guard does not import the monitor.
lazy from trimtab.guard.fallbacks.asynchronous import AsyncHedged, AsyncParallel, AsyncSequential
lazy from trimtab.guard.fallbacks.base import Answer, Prediction
lazy from trimtab.guard.fallbacks.synchronous import Hedged, Parallel, Sequential
lazy from trimtab.guard.guard import Guard
lazy from trimtab.loop import Loop
lazy from trimtab.protocol.verdict import Reason, Verdict

__all__ = [
    "Answer",
    "AsyncHedged",
    "AsyncParallel",
    "AsyncSequential",
    "Guard",
    "Hedged",
    "Loop",
    "Parallel",
    "Prediction",
    "Reason",
    "Sequential",
    "Verdict",
]
