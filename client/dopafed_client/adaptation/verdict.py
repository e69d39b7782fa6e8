"""Saying which of the three models to use, from their scores on the same patients."""

from dopafed_common.reports.adaptation import MODELS, Difference, Verdict
from dopafed_common.tasks.bootstrap import Draws, Resampled, rounded
from dopafed_common.tasks.figures import MEASURES

# With fewer patients, a bootstrap's intervals are too narrow to decide by.
_MIN_PATIENTS = 20


def verdict(draws: Draws, measure: str, patients: int) -> Verdict:
    """The adapted model is advised unless another is clearly better, since it can become either of the others."""
    if measure not in draws["adapted"]:
        measure = next(iter(draws["adapted"]))
    gains, about, adapted = {}, MEASURES[measure], draws["adapted"][measure]
    for other in ("alone", "shared"):
        theirs = draws[other][measure]
        # The one more patient of each draw is right with one of the two models, and wrong with the other.
        worth = max(adapted.down + adapted.up, theirs.down + theirs.up)
        if not about.is_share:
            worth /= 2  # Such a score's leverage is that of two patients.
        value, differences = about.sign * (adapted.value - theirs.value), about.sign * (adapted.draws - theirs.draws)
        ends = Resampled(value, differences, worth, worth).interval(is_share=False)
        gains[other] = Difference(value=value, interval=[rounded(end, measure) for end in ends])
    decides = patients >= _MIN_PATIENTS
    beaten = [other for other, gain in gains.items() if decides and gain.interval[0] > 0]
    better = [other for other, gain in gains.items() if decides and gain.interval[1] < 0]
    use, name = min(better, key=lambda other: gains[other].value, default="adapted"), about.in_a_sentence
    higher = "higher" if about.sign > 0 else "lower"
    if use == "shared":
        words = f"Use the shared model: its {name} is clearly {higher} than the adapted model's, and it is private."
    elif use == "alone":
        words = (
            f"The shared model does not help here: {MODELS[use]} has a clearly {higher} {name}. Save it with --alone."
        )
    elif len(beaten) == len(gains):
        words = f"Use the adapted model: its {name} is clearly {higher} than that of both others."
    elif beaten == ["shared"]:
        words = (
            f"Use the adapted model: its {name} is clearly {higher} than the shared model's. These patients cannot "
            "tell whether it is better than training alone."
        )
    else:
        use = "shared" if gains["shared"].value <= 0 else use
        opening = (
            f"Joining paid off, since the adapted model's {name} is clearly {higher} than alone. These patients cannot "
            "tell it from the shared model"
            if beaten
            else "These patients cannot tell the three models apart"
        )
        advice = (
            "use the shared model, which is private" if use == "shared" else "the adapted model is the better guess"
        )
        words = f"{opening}, so {advice}."
    return Verdict(
        use=use, is_clear=bool(better) or len(beaten) == len(gains), words=words, measure=measure, gains=gains
    )
