"""Each patient has one budget for life, whichever dataset, id or version they appear in."""

import json
import random
import shutil
from contextlib import closing

import pytest
from PIL import Image

from dopafed_client.boundary.caps import Measure
from dopafed_client.consent.charges import charge, is_over_the_caps
from dopafed_client.home.folder import PATIENT_KEY
from lone_node import LoneNode, write_table
from programs import in_process

BY_IMAGE = {"privacy__unit": "image"}


@pytest.fixture
def node(tmp_path):
    """Its caps have plain sums, so a cap of 4 holds one study and a cap of 7 two. test_cap_rules.py has the filter."""
    return LoneNode(tmp_path / "home", "--plain-sums")


@pytest.fixture
def dataset(tmp_path):
    """Each patient has an image of their own in each dataset."""
    return lambda name, ids: write_table(tmp_path / name, *([f"{one}.png", "x", one] for one in ids.split()))


def study(node, data, **settings):
    """Run a study, and return whom it read."""
    node.approve(data, **settings)
    read = " ".join(file.patient or name for name, file in node.frozen().items())
    node.close()
    return read


def is_over_the_cap(node):
    with closing(node.home.ledger()) as ledger:
        return is_over_the_caps(node.propose().terms, ledger.caps())


def test_new_patients_start_fresh_so_a_hospital_can_retrain_for_ever(node, dataset, tmp_path):
    node.add(dataset("scans", "a"), cap=7)
    ids, read = "a", []
    for newcomer in "bcde":
        ids += f" {newcomer}"
        node.update(data := dataset("scans", ids))
        read.append(study(node, data))
    assert read == ["a b", "a b c", "c d", "d e"]
    assert (node.totals("patients"), node.totals("patients_with_budget")) == ({"scans": 5}, {"scans": 1})
    assert "1 can take part and 4 have no budget left" in node.command("review", node.propose().digest).out
    words = node.command("ledger").out
    assert "Budget spent: 85.6% by 4 patients, 42.8% by 1 patient." in words
    assert words.count("ε =") == 1  # The cap, among the decisions.
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    assert "4 have no budget left" in in_process("node", "verify", export).out


def test_a_patient_who_leaves_and_returns_keeps_their_spending(node, dataset):
    node.add(data := dataset("scans", "a b"), cap=4)
    study(node, data)
    node.update(dataset("scans", "c"))
    node.update(write_table(data, "new.png,x,A", "c.png,x,c"))
    assert study(node, data) == "c"


def test_everybody_who_can_pay_is_charged_whether_or_not_they_are_selected(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", "1.png,x,a", "2.png,z,b"), cap=4)
    assert study(node, data) == "a"
    node.update(data)
    assert study(node, data, classes=["x", "z"]) == ""


def test_a_patient_with_little_left_can_still_pay_for_a_small_study(node, dataset):
    node.add(data := dataset("scans", "a"), cap=4)
    study(node, data)
    node.update(dataset("scans", "a b"))
    assert [study(node, data), study(node, data, privacy__epsilon=0.9)] == ["b", "a b"]


def test_a_withdrawn_reservation_comes_back_and_does_not_change_whom_a_later_study_has(node, dataset):
    node.add(data := dataset("scans", "a"), cap=4)
    node.approve(data)
    reserved = node.digest
    node.update(dataset("scans", "a b"))
    assert study(node, data) == "b"
    node.command("withdraw", reserved)
    node.update(data)
    assert study(node, data) == "a"


@pytest.mark.parametrize("later", ["a b", "a b c", "c"])
def test_over_the_cap_follows_from_versions_and_studies_and_not_from_who_is_in_them(node, dataset, later):
    node.add(data := dataset("scans", "a b"), cap=4)
    study(node, data)
    assert is_over_the_cap(node)
    assert "over the cap" in node.approve(dataset("scans", later), status=2).err
    node.update(data)
    assert not is_over_the_cap(node)
    assert study(node, data) == "c" * ("c" in later)
    assert is_over_the_cap(node)


@pytest.mark.parametrize("shared", ["p-002", "P9"])
def test_a_patient_in_two_datasets_has_one_budget_and_spends_nobody_elses(node, dataset, shared):
    node.add(first := dataset("first", "P1 P2"), cap=4)
    study(node, first)
    said = node.add(second := dataset("second", f"{shared} P3"), cap=4).out
    assert ("It shares 1 patient with first" in said) == (shared == "p-002")
    assert not is_over_the_cap(node)
    assert study(node, second) == ("P3" if shared == "p-002" else "P9 P3")


def test_the_tighter_cap_holds_for_the_patient_in_both_and_for_nobody_else(node, dataset):
    node.add(wide := dataset("wide", "a b"), cap=10)
    node.add(dataset("tight", "b c"), cap=4)
    node.update(dataset("tight", "c"))  # To leave a dataset does not lift its cap.
    assert [study(node, wide) for _ in range(2)] == ["a b", "a"]
    assert node.totals("patients_with_budget") == {"wide": 1, "tight": 1}


def test_each_cap_is_charged_at_its_own_colluders(node, dataset):
    node.add(first := dataset("first", "a b"), cap=100)
    study(node, first)
    cost = float(charge(node.home.proposal(node.digest).terms, Measure("patient", 2, False)).epsilon)
    node.add(dataset("wary", "a c"), "--colluders", 2, cap=8)
    assert cost + 3 < 8 < 2 * cost
    assert node.left()["wary"] == round(8 - cost, 1)
    assert study(node, first) == "b"


def test_the_operator_can_record_that_two_numberings_differ(node, dataset):
    node.add(first := dataset("first", "1 2"), cap=4)
    study(node, first)
    second = dataset("second", "1 2")
    for wrong in ("first", "firts=Another clinic", "second=Another clinic"):
        assert "--other-numbering" in node.add(second, "--other-numbering", wrong, status=2).err
    node.add(second, cap=4)
    assert node.totals("patients_with_budget")["second"] == 0
    node.update(second, "--other-numbering", "first=Said later")
    assert study(node, second) == "1 2"
    assert "second and first number their patients differently: Said later" in node.command("ledger").out


def test_new_pseudonyms_for_the_same_images_renew_nothing(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", "1.png,x,a", "2.png,x,b"), cap=4)
    study(node, data)
    node.update(write_table(data, "1.png,x,c", "3.png,x,c", "4.png,x,d"))
    node.update(write_table(data, "3.png,x,e", "5.png,x,f"))
    assert study(node, data) == "f"


def test_ids_whose_images_were_one_patients_stop_the_reading(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", *(f"{n}.png,x,a" for n in range(5))), cap=4)
    study(node, data)
    write_table(data, *(f"{n}.png,x,v{n}" for n in range(5)))
    assert "(5 in all) have images that are or were under one id" in node.update(data, status=2).err
    node.update(data, "--accept-ids", "Five people were filed as one")
    node.update(data)
    assert study(node, data) == ""


def test_another_dataset_can_show_that_several_ids_are_one_patient(node, tmp_path):
    node.add(visits := write_table(tmp_path / "visits", "1.png,x,v1", "2.png,x,v2"))
    people = write_table(shutil.copytree(visits, tmp_path / "people"), "1.png,x,a", "2.png,x,a")
    assert "some ids of visits" in node.add(people, status=2).err


def test_an_image_that_two_people_share_joins_neither_and_still_follows_a_new_id(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", "1.png,x,a"), cap=4)
    study(node, data)
    shutil.copy(data / "1.png", data / "2.png")
    node.update(write_table(data, "1.png,x,a", "2.png,x,z"), "--accept-ids", "The test pattern")
    assert node.totals("patients_with_budget") == {"scans": 1}
    node.update(write_table(data, "1.png,x,c", "2.png,x,z"), "--accept-ids", "The test pattern")
    assert study(node, data) == "z"


@pytest.mark.parametrize("first", [("file,label", "1.png,x"), ("file,label,patient", "1.png,x,old")])
def test_spending_by_image_follows_to_an_id_that_is_given_later(node, dataset, tmp_path, first):
    node.add(data := write_table(tmp_path / "scans", first[1], header=first[0]), "--unit", "image")
    study(node, data, **BY_IMAGE)
    node.update(write_table(data, "1.png,x,a"), "--new-layout")
    node.add(patients := dataset("patients", "a b"))
    assert study(node, patients) == "b"


def test_a_lost_list_of_participants_counts_for_all_who_had_been_in_the_dataset(node, dataset, tmp_path):
    node.add(first := dataset("first", "a b"), cap=4)
    node.add(second := dataset("second", "b c"), cap=4)
    study(node, first)
    node.update(dataset("first", "a d"))
    (account,) = node.home.ledger().accounts().values()
    node.home.stored_path("patients", account.participants).unlink()
    assert "--anew" in node.approve(second, status=2).err
    node.update(first, "--anew")
    assert (study(node, second), study(node, first)) == ("c", "d")
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    in_process("node", "verify", export)


def test_an_image_keeps_its_spending_in_another_file_and_another_dataset(node, dataset, tmp_path):
    node.add(first := dataset("first", "a b"), cap=4)
    study(node, first)
    copy = write_table(tmp_path / "copy", "1.png,x", "2.png,y", header="file,label")
    Image.open(first / "a.png").convert("RGB").save(copy / "1.png")
    node.add(copy, "--unit", "image", cap=100)
    assert study(node, copy, **BY_IMAGE) == "2.png"


def test_under_a_cap_by_image_one_image_does_not_spend_its_patients_later_ones(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", "1.png,x,a"), "--unit", "image", cap=4)
    study(node, data, **BY_IMAGE)
    node.update(write_table(data, "1.png,x,a", "2.png,x,a"))
    node.approve(data, **BY_IMAGE)
    assert list(node.frozen()) == ["2.png"]


def test_a_study_by_image_and_a_cap_by_patient_exclude_each_other(node, dataset):
    node.add(images := dataset("images", "a b"), "--unit", "image", cap=7)
    study(node, images, **BY_IMAGE)
    assert "OVER THE CAP" not in node.add(patients := dataset("patients", "b c")).out
    assert study(node, patients) == "c"
    node.update(dataset("images", "a b c"))
    assert study(node, images, **BY_IMAGE) == "a"


def test_an_exam_that_gains_an_image_keeps_its_spending(node, tmp_path):
    header, by_exam = "file,label,exam", {"model__per": "exam", "privacy__unit": "exam"}
    node.add(data := write_table(tmp_path / "scans", "1.png,x,e1", header=header), "--unit", "exam", cap=4)
    study(node, data, **by_exam)
    node.update(write_table(data, "1.png,x,e1", "2.png,x,e1", "3.png,x,e2", header=header))
    assert study(node, data, **by_exam) == "3.png"


def test_no_history_of_updates_and_studies_takes_a_patient_past_a_cap_or_depends_on_another(tmp_path, dataset):
    caps, reads = {"first": 7, "second": 4}, []
    for absent in ("", "a"):
        node, choose, read = LoneNode(tmp_path / f"home-{absent}", "--plain-sums"), random.Random(3), []
        spent, cap = dict.fromkeys("abcdefgh", 0.0), dict.fromkeys("abcdefgh", 99.0)
        for step in range(8):
            name = list(caps)[step] if step < 2 else choose.choice(list(caps))
            ids = [one for one in choose.sample("abcdefgh", 4) if one != absent]
            data, epsilon = dataset(name, " ".join(ids)), choose.choice([1.0, 3.0])
            node.add(data, cap=caps[name]) if step < 2 else node.update(data)
            cap |= {one: min(cap[one], caps[name]) for one in ids}
            able = [one for one in ids if spent[one] + epsilon <= cap[one]]
            spent |= {one: spent[one] + epsilon for one in able}
            assert study(node, data, privacy__epsilon=epsilon).split() == able
            read.append((len(ids) - len(able), [one for one in able if one != "a"]))
        reads.append(read)
    assert [able for _, able in reads[0]] == [able for _, able in reads[1]]
    assert sum(refused for refused, _ in reads[0]) > 3


def test_hashes_differ_from_node_to_node(node, dataset, tmp_path):
    stored, data = [], dataset("first", "a b")
    for one in (node, LoneNode(tmp_path / "other")):
        one.add(data)
        (index,) = one.home.folder.glob("patients/*")
        assert index.stat().st_mode & 0o077 == 0
        stored.append(json.loads(index.read_text())["members"].keys())
    assert stored[0].isdisjoint(stored[1])


@pytest.mark.parametrize("loss", ["files", "key"])
def test_a_node_that_has_lost_who_spent_what_gives_nobody_a_new_budget(node, dataset, loss):
    node.add(first := dataset("first", "a b"), cap=4)
    node.add(second := dataset("second", "b c"), cap=4)
    study(node, first)
    assert "is sound" in node.update(first, "--anew", status=2).err
    if loss == "files":
        shutil.rmtree(node.home.folder / "patients")
    else:
        (node.home.folder / PATIENT_KEY).with_suffix(".checksum").unlink()
        (node.home.folder / PATIENT_KEY).write_bytes(bytes(range(32)))
    for refused in (node.update(first, status=2), node.approve(second, status=2)):
        assert "--anew" in refused.err
    node.update(second, "--anew")
    node.approve(second, status=2)  # Until the first is read again, anybody may have been in it.
    node.update(dataset("first", "a b d"))
    assert study(node, second) == "c"
    node.approve(first, status=2)


def test_after_a_restore_forgotten_spending_counts_for_everybody_who_is_ever_in_the_dataset(node, dataset):
    node.add(first := dataset("first", "a b"), cap=7)
    node.command("ledger", "--restored", "--spent", 3, "--spent-delta", 1e-5)
    second = dataset("second", "c d")
    assert "blocked until its spending is entered" in node.add(second, cap=4).err
    for data in (first, second):
        assert "First enter what 'second' has spent" in node.approve(data, status=2).err
    node.command("ledger", "--dataset", "second", "--spent", 0, "--spent-delta", 0, "--exclusions-confirmed")
    node.approve(second, status=2)  # The forgotten versions of the first may have had these patients.
    node.update(dataset("first", "a b c"))
    assert study(node, second) == "d"
    assert study(node, first) == "a b"
    node.update(dataset("first", "e"))
    assert node.left()["first"] == 4
