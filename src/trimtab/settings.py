"""The settings of one model. docs/configuration.md describes each."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from trimtab.columnar.values import to_class_name
from trimtab.estimators.tasks import TASKS, TaskName
from trimtab.protocol.naming import hash_feature_name, hash_feature_names, is_excluded, is_hashed_name
from trimtab.protocol.policy import FeatureNaming

Ratio = Annotated[float, Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e30)]
EstimatorName = Literal["auto", "learned", "weighted", "reported", "euclidean", "mahalanobis"]
_SECONDS_PER_UNIT = frozendict(
    {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}
)
_FIXED_THRESHOLD_SETTINGS = ("max_width", "max_relative_width", "distance_percentile")


def parse_duration(duration: str) -> float:
    """Return a duration such as "90s" in seconds. Raises ValueError if it is malformed or 0."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(\S+)\s*", duration.lower())
    if not match or match[2] not in _SECONDS_PER_UNIT or not float(match[1]):
        raise ValueError(
            f"{duration!r} is not a duration; use a positive number and a unit, "
            'such as "20us", "5ms", "90s", "15m", "12h" or "7d"'
        )
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


class Objective(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A limit on one metric. `slice` is empty for all traffic, or else such as "region=eu" or "class=fraud"."""

    metric: str
    min: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None
    max: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None
    slice: Annotated[str, Meta(max_length=200)] = ""

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError(f"the objective for {self.metric} needs a min or a max")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"the objective for {self.metric} has min {self.min}, which is not below max {self.max}")
        key, _, value = self.slice_parts
        if self.slice and not (key and value):
            raise ValueError(f'slice must be like "region=eu" or "class=fraud", got {self.slice!r}')
        if key == "verdict" and value not in ("accepted", "rejected"):
            raise ValueError(f'a verdict is "accepted" or "rejected", got {value!r}')

    @property
    def slice_parts(self) -> tuple[str, ...]:
        return tuple(part.strip() for part in self.slice.partition("="))


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Construction raises ValueError for a malformed duration, or for settings that contradict each other."""

    task: TaskName | None = None
    classes: Annotated[list[str | int], Meta(max_length=1_000)] = []
    positive_class: str | int | None = None
    decision_threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    categorical_features: Annotated[list[str], Meta(max_length=2_048)] = []
    exclude_features: list[str] = []
    hide_values: list[str] = []
    tolerance: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    relative_tolerance: PositiveFloat | None = None
    default_label: str | int | float | bool | None = None
    unobserved_decisions: list[str | int] = []
    objectives: Annotated[list[Objective], Meta(max_length=20)] = []

    target_rejection: Annotated[float, Meta(ge=0, lt=1)] = 0.1
    max_risk: Ratio | None = None
    max_rejection: Ratio | None = None
    max_class_rejection: Ratio | None = None
    max_width: PositiveFloat | None = None
    max_relative_width: PositiveFloat | None = None
    distance_percentile: Annotated[float, Meta(gt=0, le=100)] | None = None
    segments: str | None = None
    audit: Ratio = 0.0
    observe: bool = False

    coverage: Annotated[float, Meta(ge=0.5, le=0.999)] = 0.9
    quantiles: Annotated[list[Annotated[float, Meta(ge=0.001, le=0.999)]], Meta(max_length=32)] = []
    estimator: EstimatorName = "auto"
    invert_uncertainty: bool = False
    latency_budget: str = "20us"
    adapt: bool = True

    max_model_share: Ratio | None = None
    model_decisions: list[str | int] = []
    max_silence: str | None = None
    harm_lasts: str = "5s"
    metrics_window: int | str | None = None
    label_window: str = "7d"
    max_pending: Annotated[int, Meta(ge=100, le=50_000_000)] = 500_000

    def __post_init__(self) -> None:
        for duration in (self.latency_budget, self.harm_lasts, self.label_window, self.max_silence or "1s"):
            parse_duration(duration)
        threshold_settings = [name for name in _FIXED_THRESHOLD_SETTINGS if getattr(self, name) is not None]
        if len(threshold_settings) > 1:
            raise ValueError(f"{' and '.join(threshold_settings)} each fix the threshold; keep one and remove the rest")
        has_classes = self.task in TASKS and TASKS[self.task].has_classes
        if self.decision_threshold is not None:
            if (self.task and not has_classes) or self.has_regression_settings:
                raise ValueError("decision_threshold is for a classifier, but other settings are for regression")
            if len(self.class_names) not in (0, 2):
                raise ValueError(f"decision_threshold needs two classes, but classes has {len(self.class_names)}")
        if has_classes and self.has_regression_settings:
            raise ValueError(
                "quantiles, max_width, max_relative_width, tolerance and relative_tolerance apply only to regression, "
                f"but task is {self.task!r}"
            )
        if self.default_label is not None:
            class_names = [(to_class_name(name) or "").casefold() for name in self.classes]
            if not (name := to_class_name(self.default_label)) or (class_names and name.casefold() not in class_names):
                raise ValueError(f"default_label must be a class or a number, got {self.default_label!r}")
        if self.max_rejection is not None and self.max_rejection < self.target_rejection and not threshold_settings:
            raise ValueError(
                f"max_rejection ({self.max_rejection}) is below target_rejection ({self.target_rejection})"
            )
        if self.max_class_rejection is not None and self.max_class_rejection < self.target_rejection:
            raise ValueError(
                f"max_class_rejection ({self.max_class_rejection}) is below target_rejection ({self.target_rejection})"
            )
        if (row_count := self.metrics_window_rows) is not None and row_count < 1:
            raise ValueError(f"metrics_window must be at least 1 prediction, got {row_count}")
        if self.metrics_window is not None and row_count is None:
            parse_duration(str(self.metrics_window))
        # A checkpoint's settings hold hashes. They were valid when they were written, and must stay readable.
        excluded_hashes = hash_feature_names(name for name in self.exclude_features if not is_hashed_name(name))
        if self.segments and is_excluded(self.segments, excluded_hashes):
            raise ValueError(f"segments is {self.segments!r}, but exclude_features removes that feature")

    def build_naming(self, feature_order: list[str]) -> FeatureNaming:
        """Return the names that guards need. `feature_order` names positional features. Excluded names are hashed."""
        excluded_hashes = hash_feature_names(self.exclude_features)
        excluded_hashes += [
            hash_feature_name(name)
            for name in feature_order
            if is_excluded(name, excluded_hashes)
            and not is_hashed_name(name)
            and hash_feature_name(name) not in excluded_hashes
        ]
        features = [
            name_hash if (name_hash := hash_feature_name(name)) in excluded_hashes else name for name in feature_order
        ]
        return FeatureNaming(
            format=1,
            features=features,
            classes=[*map(str, self.classes)],
            excluded=excluded_hashes,
            threshold_classes=self.threshold_classes,
        )

    @property
    def effective_max_rejection(self) -> float:
        return min(1.0, 3 * self.target_rejection) if self.max_rejection is None else self.max_rejection

    @property
    def effective_max_class_rejection(self) -> float:
        return max(0.5, self.target_rejection) if self.max_class_rejection is None else self.max_class_rejection

    @property
    def metrics_window_rows(self) -> int | None:
        """`metrics_window` if it is a number of predictions, and None if it is a duration or is not set."""
        text = str(self.metrics_window).strip()
        return int(text) if text.removeprefix("-").isdecimal() else None

    @property
    def quantile_levels(self) -> list[float]:
        """The distinct entries of `quantiles`, in ascending order."""
        return sorted(set(self.quantiles))

    @property
    def class_names(self) -> list[str]:
        """The distinct canonical names of `classes`."""
        return [name for name in dict.fromkeys(map(to_class_name, self.classes)) if name is not None]

    @property
    def threshold_classes(self) -> list[str] | None:
        """The classes to whose probability `decision_threshold` may apply, in order of preference, if it is set."""
        if self.decision_threshold is None:
            return None
        return [*self.class_names[1:], *filter(None, [to_class_name(self.positive_class)]), "1"]

    @property
    def has_regression_settings(self) -> bool:
        return bool(self.quantiles or self.max_width or self.max_relative_width or self.has_tolerance)

    @property
    def has_tolerance(self) -> bool:
        """Whether the user, and not the reference, defines a bad prediction."""
        return self.tolerance is not None or self.relative_tolerance is not None

    @property
    def is_rate_only(self) -> bool:
        """Whether the tuner holds only the rejection rate, and ignores the risk and uncovered inputs."""
        return self.max_risk == 1
