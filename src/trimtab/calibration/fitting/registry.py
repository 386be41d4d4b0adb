"""The registry of error estimators.

A new one is one file here with a `Candidate`, one entry in CANDIDATES, and its component in `trimtab.estimators`.
`auto` and the contract test then include it. To let users select it by name, add that to `settings.EstimatorName`.
"""

from trimtab.calibration.fitting.candidate import Candidate
from trimtab.calibration.fitting.curve import ConstantCandidate, DistanceCandidate, ReportedCandidate
from trimtab.calibration.fitting.forest import ForestCandidate
from trimtab.calibration.fitting.neighbors import NeighborsCandidate

# `auto` prefers earlier entries until it has held-out losses, and when losses are equal.
CANDIDATES: frozendict[str, Candidate] = frozendict(
    learned=ForestCandidate(),
    weighted=NeighborsCandidate(),
    distance=DistanceCandidate(),
    plain=ConstantCandidate(),
    reported=ReportedCandidate(),
)
