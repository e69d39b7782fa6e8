"""Training: one sum of gradients for each step."""

from dopafed_common.errors import UserError
from dopafed_common.inputs.kinds import Input
from dopafed_common.privacy.stage import MAX_DIMENSIONS
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import Recipe, StageKind
from dopafed_common.stages.settings import StageSettings


class TrainingStage(StageKind):
    name = "training"
    product = "the trained model"

    def is_in(self, design: Design) -> bool:
        return design.trains

    def parts(self, design: Design) -> dict[str, int]:
        return {"gradient": design.model.parameters(len(design.classes))}

    def inputs(self, design: Design) -> list[Input]:
        return [design.model.input]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        size = self.dimension(design)
        if size > MAX_DIMENSIONS:
            raise UserError(
                f"The model has {size:,} parameters, and the most is {MAX_DIMENSIONS:,}. Train fewer of them."
            )
        family, per, training = design.model.family, design.model.input.per, asked.training
        usual = design.task.clip or family.clip(design.unit, design.balance, per)
        clip = training.clip or usual * design.model.gradient_scale
        return Recipe(training.rounds or family.rounds, clip, None, training.sampling_rate or family.sampling_rate)

    def contents(self, design: Design) -> str:
        return "gradients"

    def plain_contents(self, design: Design) -> str:
        return "corrections to the model"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        facts = {"Model": f"{design.model.words}, on images of {design.model.image_size} pixels"}
        if design.balance:
            facts["Rare classes"] = f"favoured by {design.balance}, from the noisy counts"
        views = design.augmentation
        if views:
            facts["Augmentation"] = f"{views.views} shifted{' or mirrored' * views.flips} views of each image"
        return facts
