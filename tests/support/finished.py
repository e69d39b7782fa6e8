"""Run folders made by hand, with random weights."""

import numpy as np
import torch

from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier, _build
from dopafed_common.models.model import weights_of
from dopafed_common.reports.folder import MODEL, write_run
from dopafed_common.reports.result import Outcome, Span, result_of
from dopafed_common.study.terms import Study, Terms
from dopafed_common.tasks.table import SINGLE_LABEL
from hand_made import CNN, make_study

# Each would change a page that did not escape it.
NAMES = [
    '<img src="http://127.0.0.1:9/x" id="planted">',
    "</svg></table><script>document.title=1</script>",
    "=a&lt;{{ 7*7 }}",
]


def random_classifier(spec, classes=NAMES):
    network, generator = _build(spec, len(classes), Machine()), torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        tensor.normal_(std=0.15, generator=generator)
    return Classifier(spec, classes, weights_of(network))


def write_finished(folder, model=CNN):
    """h3 drops out in the fifth round of training, which is lost."""
    terms = dict(make_study(4, model, noise_multiplier=6.0)[0].terms) | {"classes": NAMES, "ordered": True}
    study, everyone = Study.read(Terms.checked(terms, "The study").encoded()), ["h0", "h1", "h2", "h3"]
    history = [
        Span(stage="statistics", first=1, last=10, hospitals=everyone, lost=False),
        Span(stage="training", first=1, last=4, hospitals=everyone, lost=False),
        Span(stage="training", first=5, last=5, hospitals=everyone, lost=True),
        Span(stage="training", first=6, last=10, hospitals=everyone[:3], lost=False),
    ]
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], 60)
    test = SINGLE_LABEL.metrics.score(
        probabilities,
        [0, 1, 2] * 20,
        NAMES,
        NAMES[0],
        ordered=True,
    )
    result = result_of(study, Outcome(history=history, test=test))
    write_run(folder, study, {MODEL: random_classifier(model).encoded()}, result)
    return folder
