"""Clinical columns as inputs: how their cells are read, and the network that takes them."""

import numpy as np
import pytest
import torch

from dopafed_client.contributions.gradients import clipped_by_group
from dopafed_common.data.column_values import declared_by
from dopafed_common.data.example_types import ANY
from dopafed_common.data.input_columns import Covariate, InputColumn
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.inputs.covariates import Slots, encoded, histograms
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.additive import ColumnScaling
from dopafed_common.models.networks import build
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import SINGLE_LABEL
from dopafed_server.planning.models import model_spec
from lone_node import write_table

AGE, SEX = Covariate("age", (), 0, 100, "years"), Covariate("sex", ("female", "male"))
PLATELETS = Covariate("platelets", (), 0, 5000, "µmol/L")
INPUTS = {"age": {"range": [0, 100], "unit": "years"}, "sex": {"categories": ["female", "male"]}}


def listed(folder, name, *cells, **reading):
    write_table(folder, *([f"p{n}", "x", cell] for n, cell in enumerate(cells)), header=f"patient,label,{name}")
    options = ReadOptions(columns={name: name}, **reading)
    return SINGLE_LABEL.labels.list_examples(folder, options, None, ANY), options


def values(folder, column, *cells, **reading):
    listing, options = listed(folder, column.name, *cells, **reading)
    listing = listing.with_values([column], options)
    return [record.path.values[0] for record in listing.records], " ".join([*listing.problems, *listing.cautions])


@pytest.mark.parametrize(
    ("column", "cell", "reading", "value"),
    [
        *((AGE, cell, {}, 45) for cell in ("45", " 45,0 ", "045Y", "45 years", "4.5e1", ">45", "45+")),
        *((AGE, cell, {}, None) for cell in ("", "NA", "n/a", "?", "[Not Available]", "unknown")),
        (AGE, "18", {"column_units": {"age": "months"}}, 1.5),
        (AGE, "999", {"column_aliases": {"age:999": "missing"}}, None),
        (PLATELETS, "2", {"column_units": {"platelets": "88.4 umol/l"}}, 176.8),
        (PLATELETS, "1,234", {"decimal": "point"}, 1234),
        (PLATELETS, "1.234", {"decimal": "comma"}, 1234),
        (Covariate("ER", ("+", "-")), "-", {}, 1),
        (SEX, " MALE", {}, 1),
        (SEX, "w", {"column_aliases": {"sex:w": "female"}}, 0),
    ],
)
def test_a_value_is_read_as_it_is_meant(tmp_path, column, cell, reading, value):
    assert values(tmp_path, column, cell, **reading) == ([value], "")


@pytest.mark.parametrize(
    ("column", "cells", "words"),
    [
        (AGE, ["999"], "outside the range of 0 to 100 years"),
        (AGE, ["018M"], "--column-unit"),
        (AGE, ["40-49"], "no number"),
        (PLATELETS, ["1,234"], "--decimal"),
        (PLATELETS, ["1.234", "980"], "thousands"),
        (SEX, ["m"], "none of female, male"),
    ],
)
def test_a_doubtful_value_is_named(tmp_path, column, cells, words):
    assert words in values(tmp_path, column, *cells)[1]


def test_a_unit_that_cannot_be_converted_by_its_name_asks_for_the_factor(tmp_path):
    with pytest.raises(UserError, match=r"is in mg/dL here.*--column-unit"):
        values(tmp_path, PLATELETS, "1", column_units={"platelets": "mg/dL"})


@pytest.mark.parametrize(
    ("cells", "declared"),
    [
        (["23", "81.5", "", "40"], {"range": [20, 90]}),
        (["1", "0", "NA"], {"categories": ["0", "1"]}),
        (["+", "-", ""], {"categories": ["+", "-"]}),
        (["1", "2a", "2b", "3"], {"categories": ["1", "2a", "2b", "3"]}),
        (["40-49", "50-59", "60-69"], {"categories": ["40-49", "50-59", "60-69"]}),
    ],
)
def test_a_simulation_tells_numbers_from_categories(tmp_path, cells, declared):
    listing, options = listed(tmp_path, "it", *cells)
    assert declared_by(listing.records, {"it": InputColumn()}, options) == {"it": InputColumn(**declared)}


def test_the_statistics_centre_and_scale_each_column_and_a_missing_value_is_the_mean():
    random, columns = np.random.default_rng(0), [AGE, PLATELETS, SEX]
    rows = np.column_stack([random.normal(70, 8, 2000), random.normal(1500, 400, 2000), random.random(2000) < 0.3])
    shares = np.array([encoded(columns, [age if n % 3 else None, *rest]) for n, (age, *rest) in enumerate(rows)])
    total = sum(histograms(columns, one) for one in shares)
    scaling = ColumnScaling.of(columns, random.normal(total, 3), 3, 2000)
    slots = Slots.of(columns).centred(shares, scaling.centre) * scaling.scale
    assert np.abs(slots.mean(axis=0)).max() < 0.05
    assert slots[1::3, 0].std() == pytest.approx(slots[:, 1].std(), rel=0.15)
    assert not slots[::3, 0].any()


def spec_of(**changes):
    plan = Plan().changed({"hospitals": list("abc"), "model.inputs": INPUTS, **changes})
    return model_spec(plan, 0, Machine())


@pytest.mark.parametrize(
    ("task", "label"),
    [
        ({"classes": list("xyz")}, 2),
        ({"classes": list("xyz"), "multi_label": True}, [1, -1, 0]),
        ({"task": "regression", "range": [0, 1]}, 2**28),
        ({"task": "survival", "spans": [1, 2, 4], "measured_in": "years"}, [2**29, 1]),
    ],
)
def test_the_closed_form_is_the_gradient_of_the_loss(task, label):
    spec = spec_of(**task, **{"model.per": "row"})
    objective, outputs = spec.task.objective, spec.task.objective.outputs(len(task.get("classes", "x")))
    network, shares = build(spec, outputs), np.array([encoded([AGE, SEX], [30, 1]), encoded([AGE, SEX], [None, 0])])
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        tensor.normal_()
    targets = np.stack([objective.output_targets(np.array(label), outputs)] * 2)
    weights = None if network.class_weights is None else torch.as_tensor(network.class_weights)
    logits = network(torch.from_numpy(shares)).double()
    losses = objective.loss(logits, torch.from_numpy(targets), torch.from_numpy(shares), weights)
    for ours, loss in zip(network.closed_form().gradients(shares, targets), losses, strict=True):
        theirs = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
        assert ours == pytest.approx(torch.cat([one.ravel() for one in theirs]).numpy(), abs=1e-5)


def test_neither_the_images_nor_the_columns_can_take_the_other_s_part_of_the_bound():
    spec = spec_of(classes=["x", "y"], **{"model.name": "cnn", "model.image_size": 8})
    groups = spec.parameter_groups(2)
    loud = np.random.default_rng(0).normal(size=spec.parameters(2)) * 1e6
    quiet_columns = np.where(np.arange(len(loud)) < groups[0].size, 1e-3, loud)
    both, images = (clipped_by_group(one, groups, 2.0) for one in (loud, quiet_columns))
    assert np.linalg.norm(both) == pytest.approx(2)
    assert np.array_equal(both[groups[0].size :], images[groups[0].size :])
    assert np.linalg.norm(both[: groups[0].size]) > 0.5
