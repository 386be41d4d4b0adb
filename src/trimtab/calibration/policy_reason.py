"""The text of a policy's `reason`: which constraint determined its threshold."""

from trimtab.calibration.context import ModelContext
from trimtab.calibration.tuner import Tuning


def format_percent(share: float) -> str:
    """Format a share from 0 to 1, with one decimal below 9.5%."""
    return f"{share:.1%}".replace(".0%", "%") if share < 0.095 else f"{share:.0%}"


def describe_tuning(context: ModelContext, segment: str, tuning: Tuning) -> str:
    """Return one or two sentences. `segment` is the segment's name, or empty for the pooled segment."""
    settings = context.settings
    target, max_risk = format_percent(settings.target_rejection), format_percent(context.max_risk or 1)
    required = format_percent(tuning.uncapped_rejection)
    uncovered = f"{format_percent(tuning.uncovered_share)} of requests have inputs that are far from the labeled data"
    match tuning.constraint:
        case _ if tuning.class_limited_rejection is not None:
            limit = format_percent(settings.effective_max_class_rejection)
            reason = (
                f"Rejecting {format_percent(tuning.class_limited_rejection)}, because max_class_rejection permits "
                f"{limit} of each class. Keeping the risk below {max_risk} would require rejecting {required}."
            )
        case "risk":
            reason = f"Rejecting {required}, more than the target of {target}, to keep the risk below {max_risk}."
        case "uncovered":
            reason = f"Rejecting {required}, because {uncovered}."
        case "cap":
            if 2 * tuning.uncovered_share > tuning.uncapped_rejection:
                cause = uncovered
            else:
                cause = f"Keeping the risk below {max_risk} would require rejecting {required}"
            limit = format_percent(settings.effective_max_rejection)
            reason = f"Rejecting {limit}, the limit set by max_rejection. {cause}."
        case "fixed":
            reason = "The threshold is fixed by the settings."
        case _:
            return f"Holding the target rejection rate of {target}."
    if segment:
        return f"{settings.segments} = {context.schema.format_category(settings.segments or '', segment)}: {reason}"
    return reason
