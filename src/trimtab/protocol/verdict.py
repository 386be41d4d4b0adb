"""The result of checking one prediction."""

from enum import StrEnum
from typing import Any

import msgspec
import numpy as np

from trimtab.columnar.table import Array

type Quantiles = frozendict[float, float]
NO_QUANTILES: Quantiles = frozendict()


class Reason(StrEnum):
    """Why a prediction was accepted or rejected. Blocks store a reason as its index here, so add new ones last."""

    NO_POLICY = "no_policy"
    TRUSTED = "trusted"
    UNCERTAIN = "uncertain"
    UNCOVERED = "uncovered"
    UNSCORABLE = "unscorable"
    CAPPED = "capped"
    AUDIT = "audit"
    OBSERVED = "observed"
    MODEL_ERROR = "model_error"
    MODEL_TIMEOUT = "model_timeout"


REASON_CODES = {reason: code for code, reason in enumerate(Reason)}


def _build_reason_mask(*reasons: Reason) -> Array:
    """Return a boolean for every uint8, since a later release's checkpoint may hold codes that are undefined here."""
    return np.isin(np.arange(256), [REASON_CODES[reason] for reason in reasons])


# Lookup tables, indexed by reason code.
IS_MODEL_FAILURE = _build_reason_mask(Reason.MODEL_ERROR, Reason.MODEL_TIMEOUT)
IS_REJECTED = IS_MODEL_FAILURE | _build_reason_mask(Reason.UNCERTAIN, Reason.UNCOVERED, Reason.UNSCORABLE)
WOULD_REJECT = IS_REJECTED | _build_reason_mask(Reason.OBSERVED)
# The policy did not trust the prediction, whether or not it was rejected. A model failure has no prediction.
IS_FLAGGED = (WOULD_REJECT & ~IS_MODEL_FAILURE) | _build_reason_mask(Reason.CAPPED, Reason.AUDIT)


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """Whether to use a prediction, with its conformal interval or class set.

    `lower`, `upper` and `classes` are None until enough labels have calibrated them. `quantiles` holds the label's
    quantile by level, for each level of the setting `quantiles` that enough labels have calibrated.
    """

    accepted: bool
    reason: Reason
    uncertainty: float | None = None
    lower: float | None = None
    upper: float | None = None
    classes: tuple[Any, ...] | None = None
    policy_version: int = 0
    quantiles: Quantiles = NO_QUANTILES

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain JSON values, as `trimtab serve` sends them. A quantile's level is a string."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])
