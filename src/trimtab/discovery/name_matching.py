"""Score how well the name of a path matches a field of the mapping."""

from collections.abc import Sequence

from trimtab.discovery.field_candidates import FieldCandidate

EXACT_MATCH, STRONG_MATCH, WEAK_MATCH, NO_MATCH = 3, 2, 1, 0


class _NameRules:
    """The names that suggest one field. Each argument is a space-separated list.

    `exact` lists complete names without separators. The others list tokens. An `excluded` token prevents any match
    except an exact one.
    """

    def __init__(self, exact: str, strong: str = "", weak: str = "", excluded: str = "") -> None:
        self.exact_names = frozenset(exact.split())
        self.strong_tokens = frozenset(strong.split())
        self.weak_tokens = frozenset(weak.split())
        self.excluded_tokens = frozenset(excluded.split())


_METADATA_TOKENS = "id uuid version at timestamp ts latency count source name type"
_RULES_BY_FIELD = frozendict(
    id=_NameRules(
        exact="predictionid requestid reqid inferenceid correlationid xrequestid",
        strong="id uuid guid puid",
        weak="key ref reference",
        excluded="model version user customer schema",
    ),
    row=_NameRules(exact="row rowindex rownumber instanceindex", strong="index position"),
    timestamp=_NameRules(
        exact="timestamp ts time eventtime predictedat scoredat observedat labeledat labelledat createdat",
        strong="timestamp ts time at datetime",
        weak="date",
    ),
    model=_NameRules(exact="model modelname modelid"),
    model_version=_NameRules(
        exact="modelversion modelrevision", weak="version revision", excluded="schema spec api app client"
    ),
    features=_NameRules(
        exact="features featurevalues inputs input instances instance x featurevector",
        strong="features inputs input",
        weak="request payload data attributes",
    ),
    prediction=_NameRules(
        exact="prediction predictions pred preds predict predicted ypred yhat",
        strong="prediction predictions pred predicted forecast estimate estimated",
        weak="score scores output outputs result results response answer class mean",
        excluded=f"{_METADATA_TOKENS} proba probability probabilities std stddev",
    ),
    probabilities=_NameRules(
        exact="probabilities proba probas probs predictproba", strong="probability probabilities proba prob"
    ),
    uncertainty=_NameRules(exact="uncertainty std stddev sigma predictionstd", strong="uncertainty"),
    embedding=_NameRules(exact="embedding"),
    attributions=_NameRules(exact="attributions shap shapvalues contributions"),
    decision=_NameRules(exact="decision"),
    label=_NameRules(
        exact="label labels actual actuals truth groundtruth outcome target ytrue",
        strong="label actual truth true outcome observed realized realised",
        weak="y final result value real reward",
        excluded=f"{_METADATA_TOKENS} pred predicted prediction output",
    ),
)
_MODEL_OUTPUT_TOKENS = frozenset(
    {"prediction", "predictions", "pred", "predicted", "output", "outputs", "result", "results", "response"}
)


def score_name_match(field: str, candidate: FieldCandidate) -> int:
    """Return a score from NO_MATCH to EXACT_MATCH."""
    tokens, parent_tokens = set(candidate.name_tokens), set(candidate.parent_tokens)
    if candidate.normalized_name in ("label", "labels", "class") and parent_tokens & _MODEL_OUTPUT_TOKENS:
        # A path such as `output.label` is a classifier's prediction, and not the ground truth.
        return STRONG_MATCH if field == "prediction" else NO_MATCH
    rules = _RULES_BY_FIELD[field]
    qualified_name = "".join([*candidate.parent_tokens[-1:], candidate.normalized_name])
    if candidate.normalized_name in rules.exact_names or qualified_name in rules.exact_names:
        return EXACT_MATCH
    if tokens & rules.excluded_tokens:
        return NO_MATCH
    if tokens & rules.strong_tokens:
        return STRONG_MATCH
    parent_matches = field in ("prediction", "label") and parent_tokens & (rules.strong_tokens | rules.weak_tokens)
    return WEAK_MATCH if tokens & rules.weak_tokens or parent_matches else NO_MATCH


def find_best_matches(
    field: str, candidates: Sequence[FieldCandidate], min_score: int = WEAK_MATCH
) -> list[FieldCandidate]:
    """Return all candidates that have the highest score, or none if that score is below `min_score`."""
    scores = [score_name_match(field, candidate) for candidate in candidates]
    best_score = max([min_score, *scores])
    return [candidate for candidate, score in zip(candidates, scores, strict=True) if score == best_score]
