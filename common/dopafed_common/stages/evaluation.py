"""Evaluation: how the finished classifiers do on the patients who were held out."""

from dopafed_common.inputs.kinds import Input
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import REPEATS, Recipe, StageKind
from dopafed_common.stages.settings import StageSettings


class EvaluationStage(StageKind):
    name = "evaluation"
    product = "scores over all hospitals"
    reads_held_out = True

    def is_in(self, design: Design) -> bool:
        return design.evaluation is not None

    def parts(self, design: Design) -> dict[str, int]:
        return {spec.kind: len(design.groups) * design.tally.size for spec in design.classifiers}

    def inputs(self, design: Design) -> list[Input]:
        return [spec.scored_input for spec in design.classifiers]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        """A round that only finds where the scores lie is one more."""
        return Recipe(REPEATS + bool(design.tally.layout()), 1.0, None if design.validation else asked.evaluation.share)

    def contents(self, design: Design) -> str:
        return f"{design.task.words.tallied} on {'held-out ' * (not design.validation)}{design.unit}s"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        assert design.evaluation is not None
        by = {"Subgroups": f"each group of {design.evaluation.by} is scored"} if design.evaluation.by else {}
        pinned = design.validation
        if pinned:
            return by | {
                "Validation": f"nothing is trained. All {design.unit}s score a finished model, {design.model.words}",
                "That model": f"its file has the SHA-256 {pinned.sha256}",
                "By the server's word": pinned.trainers,
            }
        otherwise = f"on {design.evaluation.held_out:.0%} of its patients if it has no splits"
        words = f"{share:.0%} of the budget, on each hospital's test split, or {otherwise}"
        if design.evaluation.parallel:
            words += f". Each {design.unit} is either held out or trains, and so pays for only one of the two"
        return {"Evaluation": words} | by


def joined(weights: list[bytes]) -> bytes:
    """The stage's query: each classifier's weights after their length. One that the study lost has none.

    Each classifier's layout of its tally may follow in the same way.
    """
    return b"".join(len(part).to_bytes(8) + part for part in weights)


def parted(query: bytes) -> list[bytes]:
    parts: list[bytes] = []
    while query and len(parts) < 5:
        end = 8 + int.from_bytes(query[:8])
        if end > len(query):
            raise ValueError("The query is cut short.")
        parts.append(query[8:end])
        query = query[end:]
    return parts
