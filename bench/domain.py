"""How often a model warns of other kinds of image, and of its own.

    python bench/domain.py choose|measure FOLDER [STUDY ...]

FOLDER holds the datasets by their names. `choose` reads train splits alone, and shows what the constants of
dopafed_server.planning.domain rest on. `measure` builds each domain as a server would and asks it about test splits.
Every other dataset that the model can read counts as another kind, even one with the same modality.
"""

import csv
import math
import random
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dopafed_common.data.acquisition import Acquisition, acquisition_of
from dopafed_common.data.instances import Files
from dopafed_common.data.records import Exam, Source
from dopafed_common.inputs.field_of_view import on_circle
from dopafed_common.inputs.fixed_features import unit
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.description import Domain
from dopafed_common.models.spec import ModelSpec
from dopafed_common.places import cache_folder
from dopafed_common.reports.result import Span
from dopafed_common.stages.table import STATISTICS
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.planning import domain as rules
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose
from dopafed_server.stages.statistics import Statistics

IMAGES = ("aptos", "fracture", "malaria", "covid-ct", "odir", "polyps")
VOLUMES = ("nodules", "glioma", "hippocampus")
SEGMENTS = {"task": "segmentation", "classes": ["lesion"]}
BY_IMAGE = {"privacy": {"unit": "image"}}
# The study's settings, the datasets that it can read, the sample of each that trains it, and the sample of the others.
STUDIES: dict[str, tuple[dict[str, Any], tuple[str, ...], dict[str, int], int]] = {
    "head by patient": ({}, IMAGES, {"malaria": 200, "covid-ct": 200}, 30),
    "head by image": (BY_IMAGE, IMAGES, {"aptos": 200, "fracture": 200}, 30),
    "balanced head": (BY_IMAGE | {"training": {"balance": "weights"}}, IMAGES, {"fracture": 100}, 20),
    "head on exams": ({"model": {"per": "exam"}}, IMAGES, {"odir": 100}, 20),
    "head on volumes": ({"model": {"per": "volume"}}, VOLUMES, {"nodules": 120}, 30),
    "segments images": (SEGMENTS, IMAGES, {"polyps": 80}, 8),
    "segments volumes": (SEGMENTS | {"model": {"per": "volume"}}, VOLUMES, {"hippocampus": 16, "glioma": 12}, 8),
    "cnn": ({"model": {"name": "cnn"}}, IMAGES, dict.fromkeys(IMAGES[:4], 200), 200),
}
HOSPITALS = [f"h{number}" for number in range(10)]
NOISE_DRAWS = 20


@dataclass(frozen=True)
class Sample:
    sources: list[Source]
    descriptors: np.ndarray
    mean: np.ndarray
    """Of the features or the descriptors, whichever the statistics sum."""
    acquisitions: list[Acquisition]
    patients: int
    """Of the whole split."""


def sample(folder: Path, split: str, count: int, model: ModelSpec, reader: InputReader) -> Sample:
    with open(folder / "labels.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    by_exam, files = model.input.per.unit == "exam", dict[str, list[Path]]()
    for row in rows:
        files.setdefault(row.get("exam", row["file"]) if by_exam else row["file"], []).append(folder / row["file"])
    examples = list(files.items())
    random.Random(0).shuffle(examples)
    sources: list[Source] = [Exam(name, tuple(own)) if by_exam else own[0] for name, own in examples[:count]]
    inputs: Any = reader.read(sources)
    descriptors = summed = rules.descriptors_of(model.scored_input, inputs)
    if model.centred_features:
        summed = [2**0.5 * scan.tokens.mean(axis=(0, 1, 2)) for scan in inputs] if model.segmenter else inputs
    return Sample(
        sources,
        descriptors,
        np.mean(summed, axis=0),
        [acquisition_of(Files(source), model.input.per) for source in sources],
        len({row.get("patient", row["file"]) for row in rows}),
    )


def warned(domain: Domain, one: Sample) -> float:
    pairs = zip(one.acquisitions, one.descriptors, strict=True)
    return float(np.mean([bool(domain.acquisition_warning(a) or domain.appearance_warning(d)) for a, d in pairs]))


def noisy_statistics(terms: Terms, own: Sample, seed: int, noise_factor: float) -> Statistics:
    """Return what the statistics would release. The sample stands for all patients, with the study's noise.

    `noise_factor` multiplies the noise of the mean descriptor alone, as another share of the budget would.
    """
    stage, scales = terms.stage("statistics"), STATISTICS.scales(terms.design)
    counts = terms.model.task.objective.counts(np.array(0), len(terms.classes))
    parts = {"counts": counts, "features": own.mean, "descriptor": own.mean}
    if terms.measures_field_of_view:
        parts["field_of_view"] = np.mean([on_circle(max(one.fields_of_view)) for one in own.acquisitions], axis=0)
    row = np.concatenate([scale * parts[name] for name, scale in scales.items()])
    std = noise_of_mean(terms, stage, [len(HOSPITALS)] * stage.rounds)
    span = Span(stage=stage.name, first=1, last=stage.rounds, hospitals=HOSPITALS, lost=False)
    statistics, stds = Statistics(terms, stage, {}, [span]), np.full(len(row), std)
    stds[len(counts) : len(counts) + len(own.mean)] *= noise_factor
    statistics.absorb(1, stage.rounds * np.random.default_rng(seed).normal(own.patients * row, stds))
    return statistics


def domains_of(terms: Terms, own: Sample, test: Sample | None, noise_factor: float = 1.0) -> list[Domain]:
    """Return a domain for each draw of the noise, at a server with no public images and with these test images."""
    model, descriptors, known = terms.model, rules.Descriptors(), Domain()
    if test:
        descriptors = rules.Descriptors(test=test.descriptors)
        known = rules.acquisition_domain(model, None, test.sources)
    domains = []
    for seed in range(NOISE_DRAWS):
        statistics = noisy_statistics(terms, own, seed, noise_factor)
        noisy = statistics.mean_descriptor()
        assert noisy is not None
        appearance = rules.appearance_of(model, descriptors, noisy._replace(noise=noise_factor * noisy.noise))
        field_of_view = known.field_of_view if test else rules.field_of_view_of(statistics.mean_field_of_view())
        domains.append(Domain(modalities=known.modalities, field_of_view=field_of_view, appearance=appearance))
    return domains


def rates(domains: list[Domain], name: str, asked: dict[str, Sample]) -> str:
    by_set = {other: np.mean([warned(domain, one) for domain in domains]) for other, one in asked.items()}
    own = by_set.pop(name)
    least = min(by_set, key=by_set.__getitem__)
    checked = np.mean([domain.appearance is not None for domain in domains])
    others = np.mean(list(by_set.values()))
    return f"own {own:.1%}, others {others:.1%} ({least} {by_set[least]:.0%}), appearance checked in {checked:.0%}"


def choose(name: str, train: dict[str, Sample]) -> None:
    """Let the first half of the sample stand for the server's images, and ask about the second."""
    known, asked = np.array_split(train[name].descriptors, 2)
    centre = unit(known.sum(axis=0))
    own, others = 1 - asked @ centre, [1 - one.descriptors @ centre for key, one in train.items() if key != name]
    for stds in (2.5, 3, 3.5, 4):
        limit = rules.limit_of(rules.distances_left_out(known), stds)
        found = np.mean([np.mean(one > limit) for one in others])
        print(f"  {stds} standard deviations: limit {limit:.3f}, own {np.mean(own > limit):.1%}, others {found:.1%}")
    low, high = np.quantile(own, 0.98), np.quantile(np.concatenate(others), 0.05)
    print(f"  mean distance {own.mean():.3f}; 98% of its own are within {low:.3f}, and 95% of others beyond {high:.3f}")


def choose_share(terms: Terms, name: str, train: dict[str, Sample]) -> None:
    """Show what other shares of the budget for the mean descriptor would give."""
    present = STATISTICS.layout(terms.design)["descriptor"].percent
    for percent in (1, 2, 3, 5, 8):
        for words, test in (("with test images", train[name]), ("without", None)):
            domains = domains_of(terms, train[name], test, math.sqrt(present / percent))
            print(f"  {percent}% of the budget, {words}:", rates(domains, name, train))


def main(mode: str, root: Path, titles: list[str]) -> None:
    machine = Machine(cache=cache_folder() / "domain")
    for title in titles or STUDIES:
        settings, names, own_counts, other_count = STUDIES[title]
        plan = Plan.checked({"classes": ["a", "b"], "hospitals": HOSPITALS} | settings, title)
        model = model_spec(plan, 0, machine)
        reader = InputReader(model.scored_input, machine)

        def samples(split: str, counts: dict[str, int], model: ModelSpec = model, reader: Any = reader) -> Any:
            return {name: sample(root / name, split, count, model, reader) for name, count in counts.items()}

        terms = propose(plan, {one: secrets.token_hex(32) for one in HOSPITALS}, model, None).terms
        counts = dict.fromkeys(names, other_count) | own_counts
        train = samples("train", counts)
        asked = train if mode == "choose" else samples("test", counts)
        for name in own_counts:
            print(f"{title}, {name} ({len(asked[name].sources)} of its own, at least {other_count} of each other)")
            own = train[name]
            if mode == "choose":
                choose(name, train)
                if terms.measures_appearance:
                    choose_share(terms, name, train)
            else:
                print("  the server has these images:", rates(domains_of(terms, own, asked[name]), name, asked))
                print("  the server has other images:", rates(domains_of(terms, own, own), name, asked))
            print(f"  sums of {own.patients:,} patients alone:", rates(domains_of(terms, own, None), name, asked))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
