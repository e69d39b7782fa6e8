"""The contributions that count: the survey, the statistics and the evaluation.

Each makes a row of every example, and a patient's vector is the mean of their rows. So a patient counts once, and one
whose examples differ counts in part for each.
"""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Example, Patient, VectorOf, require_no_query
from dopafed_common.data.categories import group_names
from dopafed_common.inputs.covariates import histograms, split
from dopafed_common.inputs.kinds import descriptor
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.stages.table import STATISTICS, SURVEY, parted
from dopafed_common.study.terms import Terms


def survey(terms: Terms, machine: Machine) -> Contribution:
    """Return the survey's contribution: a count of one, the label's row, each column's group, and any curves."""
    labels = terms.model.task.metrics.survey(terms.classes)
    sizes = [len(group_names(column)) for column in terms.columns.values()]
    scales = np.repeat(SURVEY.scales(terms.design), list(SURVEY.parts(terms.design).values()))

    def row_of(example: Example) -> NDArray[np.float64]:
        target = example.target.numpy()
        tables = [np.arange(size) == group for size, group in zip(sizes, example.groups, strict=True)]
        curves = [np.kron(table, labels.curves.row(target)) for table in ([1], *tables)] if labels.curves else []
        return scales * np.concatenate([[1], labels.row(target), *tables, *curves])

    return _mean_of(row_of)


def statistics(terms: Terms, machine: Machine) -> Contribution:
    """Return the statistics' contribution: the task's counts and, if the study needs it, what the images are like."""
    objective, kind, scales = terms.model.task.objective, terms.model.fixed_input, STATISTICS.scales(terms.design)

    def row_of(example: Example) -> NDArray[np.float64]:
        counts = objective.counts(example.target.numpy(), len(terms.classes))
        parts: dict[str, NDArray[np.floating]] = {"counts": counts}
        if "features" in scales:
            parts["features"] = kind.mean_features(example.inputs[0].numpy())
        if "profile" in scales:
            parts["profile"] = kind.profile(example.inputs[0].numpy())
        if "columns" in scales:
            _, (shares,) = split(example.inputs[0].numpy()[None], len(kind.covariates))
            parts["columns"] = histograms(kind.covariates, shares)
        if "descriptor" in scales:
            parts["descriptor"] = descriptor(kind, example.inputs[0].numpy())
        if "field_of_view" in scales:
            parts["field_of_view"] = example.inputs[1].numpy()
        return np.concatenate([scale * parts[name] for name, scale in scales.items()])

    return _mean_of(row_of)


def _mean_of(row_of: Callable[[Example], NDArray[np.float64]]) -> Contribution:
    def answering(query: bytes) -> VectorOf:
        require_no_query(query)
        return lambda patient: patient.mean(row_of)

    return answering


def evaluation(terms: Terms, machine: Machine) -> Contribution:
    """Return the evaluation's contribution, whose vector is groups × models × the task's counts."""
    design = terms.design
    specs, shape = design.classifiers, (len(design.groups), len(design.classifiers), design.counts_layout.size)
    by = terms.evaluation.by if terms.evaluation else None
    column = list(terms.columns).index(by) if by else None

    def answering(query: bytes) -> VectorOf:
        parts = parted(query)
        weights, edges = parts[: len(specs)], parts[len(specs) :] or [b""] * len(specs)
        if terms.validation and [hashlib.sha256(part).hexdigest() for part in weights] != [terms.validation.sha256]:
            raise ValueError("The model is not the one that the study pins.")
        scored = {}
        for place, (spec, own_weights, own_edges) in enumerate(zip(specs, weights, edges, strict=True)):
            if own_weights:
                model = Classifier(spec, terms.classes, own_weights, machine)
                scored[place] = model, model.counts_layout(len(specs)).with_edges(own_edges)
            else:  # The study has lost this model, but edges that do not fit are still refused.
                design.counts_layout.with_edges(own_edges)

        def vector_of(patient: Patient) -> NDArray[np.float64]:
            sums, sizes = np.zeros(shape), np.zeros(shape[0])
            for example in patient.examples:
                group = 0 if column is None else example.groups[column]
                sizes[group] += 1
                for place, (model, layout) in scored.items():
                    sums[group, place] += layout.row(model.outcome(example.inputs[place]), example.target.numpy())
            for group in np.flatnonzero(sizes).tolist():
                for place, (_, layout) in scored.items():
                    counts = layout.of_patient(sums[group, place] / sizes[group])
                    sums[group, place] = sizes[group] / patient.size * counts
            return sums.ravel()

        return vector_of

    return answering
