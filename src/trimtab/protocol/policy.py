"""Everything that a guard needs to compute verdicts, as plain data."""

from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict, replace

from trimtab.columnar.values import MAX_MAGNITUDE
from trimtab.estimators.estimator import Estimator
from trimtab.estimators.weekly_profile import Adjustment

# The quantity that is compared with the threshold:
#   error           the expected error, plus a penalty for distance above 1
#   distance        the distance to the covered inputs
#   own             the uncertainty that the service reported, or else that of its class probabilities
#   width           the interval's width, extended to include the prediction
#   relative_width  that width divided by the prediction's magnitude
type UncertaintyMeasure = Literal["error", "distance", "own", "width", "relative_width"]
type Ratio = Annotated[float, msgspec.Meta(ge=0, le=1)]

VERSIONS_PER_EPOCH = 1_000_000  # The policy version numbers that are reserved for each fencing epoch.
# The time from a policy's creation to its use by a guard. Shadow verdicts and replay apply the same delay.
POLICY_DELAY_SECONDS = 0.25
MIDDLE_LEVEL_INDEX = 6
THRESHOLD_LEVEL_COUNT = 2 * MIDDLE_LEVEL_INDEX + 1


class ClassLimits(msgspec.Struct, frozen=True):
    """The thresholds that enforce `max_class_rejection`.

    A covered prediction is rejected if its uncertainty exceeds both the common threshold and its class's limit.
    `trimtab.scoring.class_limiter` corrects each limit from the guard's own counts.
    """

    # Pairs of threshold and tie share, by the predicted class's index in `Policy.classes`. Other classes have no limit.
    by_class_index: dict[Annotated[int, msgspec.Meta(ge=0)], tuple[float, Ratio]]
    # These replace the fields of `Rule`. They are stricter, so that the other classes make up the rejection rate.
    threshold: float
    tie_share: Ratio = 0.0
    threshold_levels: list[tuple[float, Ratio]] = []
    max_rejection: Ratio = 1.0  # The share of each limited class that its token bucket lets a guard reject.
    risk_threshold: float | None = None  # From this uncertainty on, a configured `max_risk` overrides the buckets.


class Rule(msgspec.Struct, frozen=True):
    """The rejection threshold and conformal quantiles of one segment, or of all requests outside the segments."""

    threshold: float
    tie_share: Ratio = 0.0  # The share to reject of the predictions whose uncertainty equals the threshold.
    # How far the interval extends beyond the estimator's interval, in multiples of that interval's width.
    # If the estimator does not shape intervals, how far it extends from the prediction, in the label's unit.
    lower_margin: float | None = msgspec.field(default=None, name="below")
    upper_margin: float | None = msgspec.field(default=None, name="above")
    # The pooled floor. Without `class_floors`, a class is in the class set if its probability is at least this.
    min_class_probability: float | None = msgspec.field(default=None, name="class_floor")
    # Pairs of threshold and tie share, from strict to loose. The guard's RateController selects one, so that the
    # rejection rate tracks `target_rejection`. If there are none, `threshold` and `tie_share` apply.
    threshold_levels: list[tuple[float, Ratio]] = msgspec.field(default_factory=list, name="ladder")
    target_rejection: Ratio = msgspec.field(default=0.0, name="target")
    # A guard of an earlier release ignores the fields below, so the fields above are calibrated without them.
    # Each class's own floor, in the order of `Policy.classes`. With these, a set also holds the likeliest class.
    class_floors: list[float] = []
    class_limits: ClassLimits | None = None
    # Pairs of level and margin, both ascending. A quantile is the upper bound that its margin gives as `upper_margin`.
    quantile_margins: list[tuple[float, float]] = []

    def __post_init__(self) -> None:
        if (level_count := len(self.threshold_levels)) not in (0, THRESHOLD_LEVEL_COUNT):
            raise ValueError(f"`threshold_levels` must have 0 or {THRESHOLD_LEVEL_COUNT} entries, got {level_count}")

    def resolve_thresholds(self) -> Rule:
        """Return a copy without `class_limits`, whose thresholds are those that apply to a class without a limit."""
        if (limits := self.class_limits) is None:
            return self
        return replace(
            self,
            threshold=limits.threshold,
            tie_share=limits.tie_share,
            threshold_levels=limits.threshold_levels,
            class_limits=None,
        )

    def get_class_threshold(self, class_index: int) -> tuple[float, float]:
        """Return the threshold and tie share, without rate control, for a prediction of the class at `class_index`."""
        rule = self.resolve_thresholds()
        class_limit = self.class_limits.by_class_index.get(class_index) if self.class_limits else None
        if class_limit is None or class_limit[0] < rule.threshold:
            return rule.threshold, rule.tie_share
        return class_limit if class_limit[0] > rule.threshold else (rule.threshold, rule.tie_share * class_limit[1])

    def disable_rate_control(self) -> Rule:
        class_limits = self.class_limits and replace(self.class_limits, threshold_levels=[])
        return replace(self, threshold_levels=[], class_limits=class_limits)

    def convert_to_unadjusted(self, adjustment: Adjustment, measure: UncertaintyMeasure) -> Rule:
        """Return the rule under which a guard of an earlier release, which omits `adjustment`, decides the same."""
        divisor = adjustment.error_factor if measure == "error" else 1.0
        return Rule(
            threshold=self.threshold / divisor,
            tie_share=self.tie_share,
            lower_margin=adjustment.convert_margin(self.lower_margin, -1),
            upper_margin=adjustment.convert_margin(self.upper_margin, 1),
            min_class_probability=adjustment.convert_class_floor(self.min_class_probability),
            threshold_levels=[(threshold / divisor, tie_share) for threshold, tie_share in self.threshold_levels],
            target_rejection=self.target_rejection,
        )


class ScoreRule(msgspec.Struct, frozen=True):
    """The prediction is the probability of the second of `classes`, which is predicted from `threshold` on."""

    classes: tuple[str, str]
    threshold: Ratio


class HiddenRules(msgspec.Struct, frozen=True):
    """The fields of `Policy` that `Policy.hide_rules` replaces."""

    measure: UncertaintyMeasure
    rule: Rule
    segments: dict[str, Rule]


class Policy(msgspec.Struct, frozen=True):
    """Thresholds and margins, which are small and change often. The estimator is published as a separate record."""

    format: Literal[1]
    model: str
    model_version: str
    version: int
    time: float  # A Unix timestamp in seconds.
    reason: str  # Why the threshold has this value, for people to read.
    estimator_id: str  # The result of `hash_estimator`.
    measure: UncertaintyMeasure
    rule: Rule  # For requests that belong to none of `segments`.
    max_rejection: Ratio
    # Whether the estimator shapes intervals and class sets.
    is_adaptive: bool = msgspec.field(default=True, name="shaped")
    reject_uncovered: bool = True
    audit: Ratio = 0.0  # The share of rejections to accept instead, so that they get labels.
    observe: bool = False  # Accept every request, and report those that would be rejected as `observed`.
    classes: list[str] = []
    segment_feature: str | None = None
    segments: dict[str, Rule] = {}  # By the value of `segment_feature`.
    reason_kind: str = ""  # Identifies `reason` apart from its numbers, such as "target" or "cap/north".
    score_rule: ScoreRule | None = None
    hidden_rules: HiddenRules | None = None
    invert_uncertainty: bool = False  # The measure `own` is one minus the value that the service reported.
    # No label has been negative, so bounds and quantiles are clipped at 0. The measures use the unclipped width, so
    # a guard of an earlier release, which does not clip, rejects the same requests.
    is_non_negative: bool = False

    def hide_rules(self, estimator: Estimator | None = None) -> Policy:
        """Return the form that the policy topic holds.

        A guard of an earlier release would read each score as a class of its own. With a `score_rule`, it therefore
        gets a rule that rejects only uncovered inputs, and gives no class set. The same holds for an uncertainty that
        it would not invert. It also ignores the weekly profile of `estimator`, so it gets the rules for the hour of
        the policy's `time`.
        """
        hidden = replace(self, hidden_rules=HiddenRules(self.measure, self.rule, self.segments))
        if self.score_rule or self.invert_uncertainty:
            return replace(hidden, measure="distance", rule=Rule(2 * MAX_MAGNITUDE), segments={})
        if not (estimator and estimator.weekly_profile):
            return self
        adjustment = estimator.weekly_profile.get_adjustment(self.time)
        segments = {name: rule.convert_to_unadjusted(adjustment, self.measure) for name, rule in self.segments.items()}
        return replace(hidden, rule=self.rule.convert_to_unadjusted(adjustment, self.measure), segments=segments)

    def restore_rules(self) -> Policy:
        """Invert `hide_rules`."""
        return replace(self, hidden_rules=None, **asdict(self.hidden_rules)) if self.hidden_rules else self

    def resolve_rules(self) -> list[Rule]:
        """Return the result of `Rule.resolve_thresholds` for `rule`, then for each segment."""
        return [rule.resolve_thresholds() for rule in (self.rule, *self.segments.values())]

    def get_class_limits(self) -> list[ClassLimits | None]:
        """Return the `class_limits` of `rule`, then those of each segment."""
        return [rule.class_limits for rule in (self.rule, *self.segments.values())]


class FeatureNaming(msgspec.Struct, frozen=True):
    """The part of a model's configuration that a guard needs before it sends any telemetry."""

    format: Literal[1]
    features: list[str] = []  # The names of features that are given by position.
    classes: list[str] = []  # The classes of probabilities that are given by position.
    excluded: list[str] = []  # The results of `hash_feature_name` for the features that must not be sent.
    threshold_classes: list[str] | None = None  # See `Settings.threshold_classes`. Only decoders read it.


class PolicyBundle(msgspec.Struct, frozen=True):
    """A policy with its estimator: the content of policy.json."""

    policy: Policy
    estimator: Estimator
    naming: FeatureNaming = FeatureNaming(1)

    def list_features(self) -> list[str]:
        """Return the features whose names, and statistics or categories, the bundle contains."""
        inputs = self.estimator.inputs
        projected_names = inputs.projected_features.names if inputs.projected_features else []
        segment_names = filter(None, [self.policy.segment_feature])
        return [*inputs.numeric_features, *projected_names, *inputs.category_encodings, *segment_names]

    def disable_rate_control(self) -> PolicyBundle:
        """Return a copy without `threshold_levels`, so that every rule's threshold is fixed."""
        default_rule = self.policy.rule.disable_rate_control()
        segments = {name: rule.disable_rate_control() for name, rule in self.policy.segments.items()}
        return replace(self, policy=replace(self.policy, rule=default_rule, segments=segments))


def hash_estimator(estimator_json: bytes) -> str:
    return sha256(estimator_json).hexdigest()[:16]
