"""Read and compile policies, and raise PolicyError for those that cannot compute a verdict."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from trimtab.estimators.packed_features import Features
from trimtab.protocol.policy import PolicyBundle
from trimtab.scoring.prediction_sets.base import RowEstimator
from trimtab.scoring.row_evaluator import RowEvaluator, SharedCounters, compile_row_estimator, compile_row_evaluator


class PolicyError(ValueError):
    """A policy is corrupt, or comes from a later release."""


class CompiledPolicy(msgspec.Struct, frozen=True):
    """A bundle with its functions for the request path."""

    bundle: PolicyBundle
    copy_features: Callable[[dict[Any, Any]], Features]  # Its result is valid only for this policy's estimator.
    estimate_row: RowEstimator
    evaluate_row: RowEvaluator


def compile_policy(
    bundle: PolicyBundle, shared_counters: SharedCounters, previous: CompiledPolicy | None = None
) -> CompiledPolicy:
    """Compile `bundle`, and reuse the compiled estimator of `previous` if it is unchanged.

    One test request is evaluated with separate counters. Raises PolicyError if that fails.
    """
    policy = bundle.policy
    try:
        if (
            previous
            and previous.bundle.estimator is bundle.estimator
            and previous.bundle.policy.measure == policy.measure
        ):
            copy_features, estimate_row = previous.copy_features, previous.estimate_row
        else:
            copy_features = bundle.estimator.inputs.compile_feature_copier()
            estimate_row = compile_row_estimator(bundle.estimator, exact_distance=policy.measure == "distance")
        compile_row_evaluator(bundle, estimate_row, SharedCounters())("trial", {}, 0.0, None, None, 0.0)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise PolicyError(f"policy {policy.version} of {policy.model} is inconsistent: {error!r}") from error
    evaluate_row = compile_row_evaluator(bundle, estimate_row, shared_counters)
    return CompiledPolicy(bundle, copy_features, estimate_row, evaluate_row)


def read_bundle(path: Path) -> PolicyBundle:
    """Read a policy.json. Raises PolicyError if its content is not valid."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=PolicyBundle)
    except msgspec.DecodeError as error:
        raise PolicyError(f"{path} is not a policy that this release can read: {error}") from error
