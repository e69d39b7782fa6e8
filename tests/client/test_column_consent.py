"""What a node offers, approves and reads of a study with input columns."""

import pytest

from lone_node import LoneNode, write_table

HEADER = "patient,months,event,Alter,sex,secret"
ROWS = "p,12,1,780,W,a", "q,30,0,,M,b", "r,6,1,2400,divers,c"
OFFER = "--task", "survival", "--columns", "age=Alter,sex"
INPUTS = {"age": {"range": [18, 100], "unit": "years"}, "sex": {"categories": ["female", "male"]}}
STUDY = {"task": "survival", "classes": ["death"], "spans": [1, 2, 4], "measured_in": "years"}
STUDY |= {"model": {"per": "row", "inputs": INPUTS}}


@pytest.fixture
def data(tmp_path):
    return write_table(tmp_path / "data", *ROWS, header=HEADER)


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


def said(done):
    return " ".join((done.out + done.err).split())


def test_a_hospital_maps_its_own_spellings_and_units_and_an_unfit_value_counts_as_missing(node, data):
    node.add(data, *OFFER, "--column-unit", "age=months", "--column-alias", "sex:W=female")
    node.propose(**STUDY)
    review = said(node.command("review"))
    assert "Input age: 18 to 100 years" in review
    assert "It offers age, sex." in review
    approval = said(node.approve(data, "--column-alias", "sex:M=male", **STUDY))
    assert "outside the range of 18 to 100 years" in approval
    assert "'divers', which is none of female, male" in approval
    files = node.frozen().values()
    assert [file.values for file in files] == [(65, 0), (None, 1), (None, None)]
    assert [tuple(file.target) for file in files] == [(2**28, 1), (5 * 2**27, 0), (2**27, 1)]


def test_aliases_that_swap_two_values_are_applied_once(node, tmp_path):
    data = write_table(tmp_path / "data", "p,12,1,60,female,a", "q,30,0,70,male,b", header=HEADER)
    node.add(data, *OFFER, "--column-alias", "sex:female=male", "--column-alias", "sex:male=female")
    assert "It is taken to have age in years" in said(node.command("review", node.propose(**STUDY).digest))
    node.approve(data, **STUDY)
    assert [file.values for file in node.frozen().values()] == [(60, 1), (70, 0)]


def test_a_column_that_is_not_offered_or_has_another_unit_is_refused(node, data):
    node.add(data, *OFFER, "--column-unit", "age=kg")
    assert "is in kg here, and the study has it in years" in said(node.approve(data, status=2, **STUDY))
    prying = STUDY | {"model": {"per": "row", "inputs": {"secret": ["a", "b"]}}}
    assert "secret" in said(node.approve(data, status=2, **prying))
    assert not any("secret" in path.read_text() for path in node.home.folder.glob("catalogues/*"))


def test_rows_without_images_need_a_cap_by_patient(node, data, tmp_path):
    assert "only a patient's id can tell" in said(node.add(data, *OFFER, "--unit", "exam", status=2))
    no_ids = write_table(tmp_path / "no-ids", "12,1,60,W", "30,0,70,M", header="months,event,Alter,sex")
    assert "only a patient's id can tell" in said(node.add(no_ids, *OFFER, status=2))
    with pytest.raises(Exception, match='should be "patient" for a model without images'):
        node.propose(**STUDY, privacy__unit="exam")
