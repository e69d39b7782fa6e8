"""The accuracy that a study's noise is likely to cost, from one ratio of signal to noise."""

import math

from dopafed_common.study.terms import Terms


def signal_per_patient(terms: Terms) -> float:
    """The most that one patient adds to the gradients of all rounds, against the length of the noise in them."""
    stage, hospitals = terms.stage("training"), len(terms.hospitals)
    noise = stage.noise_multiplier * math.sqrt(stage.dimension * hospitals / (hospitals - terms.privacy.colluders))
    return stage.sampling_rate * math.sqrt(stage.rounds) / noise
