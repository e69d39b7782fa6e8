"""A patient who withdraws. test_neighbours.py shows that the sums lack them."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import openpyxl
import pytest

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.boundary import preparation
from dopafed_client.boundary.entries import Release
from dopafed_client.consent.exclusion import exclude
from dopafed_client.consent.patient_ids import read_ids
from dopafed_client.consent.uses import histories
from dopafed_client.home.folder import PATIENT_KEY, REGISTERS
from dopafed_common.errors import UserError
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.segmentation import Scan, Scans
from dopafed_common.wire.messages import OFFER, ROUND, Refusal, Round
from local_site import ask, key_of
from lone_node import LoneNode, write_patients, write_table

IDS = ["Mrn-00417", "Mrn-00526", "Mrn-00635", "Mrn-00744"]


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(node, tmp_path):
    node.add(folder := write_patients(tmp_path / "scans", *IDS))
    return folder


def patients_of(node):
    return sorted(file.patient for file in node.frozen().values())


def holders(folder, content):
    return [path.name for path in folder.rglob("*") if path.is_file() and content in path.read_bytes()]


def test_the_id_leaves_the_home_and_stays_out_of_a_new_export(node, data):
    node.approve(data)
    node.release()
    assert holders(node.folder, b"00417")
    said = node.command("exclude", "mrn 417", "--by", "The officer", "--note", "Letter of 3 May")
    assert "cannot be recalled" in said.out
    assert not said.err
    assert patients_of(node) == IDS[1:]
    assert not holders(node.folder, b"00417")
    assert not holders(node.folder, str(data / "0.png").encode())
    entry = node.statement()["entries"][-1]
    assert (entry["kind"], entry["patients"], entry["decided"]["by"]) == ("exclusion", 1, "The officer")
    assert "intact" in node.command("ledger", "--verify").out

    write_table(data, "new.png,x,MRN417", *(f"{n}.png,{'xy'[n % 2]},{IDS[n]}" for n in (1, 2, 3)))
    (data / "0.png").unlink()
    node.update(data)
    assert not holders(node.folder, b"MRN417")
    node.approve(data)
    assert patients_of(node) == IDS[1:]
    assert "1 was excluded already" in node.command("exclude", IDS[0]).out


def test_an_excluded_patients_pictures_under_a_new_id_stop_an_update(node, data):
    node.approve(data)
    node.command("exclude", IDS[0])
    node.approve(data, privacy__epsilon=1.0)
    write_patients(data, "Other-1", *IDS[1:])
    assert "those of an excluded patient" in node.update(data, status=2).err
    node.command("exclude", "Other-1", "--allow-unknown")
    node.update(data)
    node.approve(data)
    assert patients_of(node) == IDS[1:]


def test_an_excluded_patients_picture_in_another_dataset_is_named_and_used_no_more(node, data, tmp_path):
    shutil.copy(data / "0.png", write_patients(other := tmp_path / "other", "Other-1", "Other-2"))
    node.add(other)
    assert "same images under 'Other-1'" in node.command("exclude", IDS[0]).err
    assert "1 of excluded patients" in node.approve(other).err
    assert patients_of(node) == ["Other-2"]


def test_what_a_study_skipped_of_an_excluded_patient_is_purged(node, tmp_path):
    node.add(data := write_table(tmp_path / "scans", "Visit-1.png,x,p", "Visit-2.png,x,q"))
    (data / "Visit-1.png").unlink()
    node.approve(data)
    assert "Visit-1" in node.command("review", node.digest).out
    node.command("exclude", "p")
    assert not holders(node.folder, b"Visit-1")


def test_an_unknown_id_is_named_and_holds_for_a_later_dataset(node, data, tmp_path):
    assert "'Late-9'" in node.command("exclude", "Late-9", status=2).err
    node.add(later := write_patients(tmp_path / "later", "Late-8", "Late-9"))
    node.approve(later)
    assert patients_of(node) == ["Late-8"]


def test_another_numbering_keeps_its_own_patient(node, data, tmp_path):
    node.add(eyes := write_patients(tmp_path / "eyes", *IDS), "--other-numbering", "scans=Another register")
    node.approve(eyes)
    assert "--dataset" in node.command("exclude", IDS[0], status=2).err
    node.command("exclude", IDS[0], "--dataset", "scans")
    assert patients_of(node) == IDS
    node.approve(data)
    assert patients_of(node) == IDS[1:]
    assert "is in eyes" in node.command("lookup", IDS[0], "--dataset", "eyes").out


def test_a_dataset_without_ids_is_said_to_be_out_of_reach(node, data, tmp_path):
    node.add(write_table(tmp_path / "bare", "a.png,x", "b.png,y", header="file,label"), "--unit", "image")
    assert re.search(r"^Warning: bare has examples with no patient id", node.command("exclude", IDS[0]).err)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "at least one patient"),
        (["***"], "no letter or digit"),
        ([",".join(IDS)], "could be several"),
        (["4.17E+11"], "spreadsheet"),
        (["list.csv"], "--file"),
        (["1.", IDS[0], "2.", IDS[1]], "an item in a list"),
        ([IDS[0], "--note", "Letter from (MRN 417)"], "must hold no patient id"),
        ([IDS[0], "--anew"], "is sound"),
    ],
)
def test_bad_input_excludes_nobody(node, data, arguments, words):
    assert words in node.command("exclude", *arguments, status=2).err
    assert "exclusion" not in [entry["kind"] for entry in node.statement()["entries"]]


@pytest.mark.parametrize(
    "content",
    [
        b"A-1\nB 2\n",
        b"\xef\xbb\xbfPatient ID\r\n A-1 \r\n\r\nB 2",
        "\nid\nA-1\nB 2\n".encode("utf-16"),
        b"Withdrawals\npatient\nA-1\nB 2\n",
        b'"A-1",\n"B 2",\n',
        b"Withdrawals\ndate;MRN\n2026-01-02;A-1\n2026-01-03;B 2\n;\n",
    ],
)
def test_a_list_is_read_as_people_save_it(tmp_path, content):
    (path := tmp_path / "ids.csv").write_bytes(content)
    assert read_ids(path) == ["A-1", "B 2"]


@pytest.mark.parametrize("rows", [[["A-1"], [7]], [["when", "patient"], ["May", "A-1"], ["June", 7]]])
def test_a_workbook_is_read(tmp_path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path := tmp_path / "ids.xlsx")
    assert read_ids(path) == ["A-1", "7"]


@pytest.mark.parametrize(
    "content",
    [
        *("", "patient\n", "A-1,B-2\n", "A-1\nB-2;C-3\n", "patient,subject\nA-1,B-2\n", "A-1\npatient\nC-3\n"),
        *("date,MRN\nMay,A-1\nB-2\n", "date,MRN\nMay,A-1\nMay;B-2\n", "name,MRN\nDoe, J,417\n"),
        *("patient\nA-1\ndate,patient\nMay,C-3\n", 'MRN,note\nA-1,"called\nB-2,wrote"\n'),
    ],
)
def test_a_list_that_is_empty_or_ambiguous_is_refused(tmp_path, content):
    (path := tmp_path / "ids.csv").write_text(content)
    with pytest.raises(UserError):
        read_ids(path)


@pytest.mark.parametrize("loss", ["register", "key"])
def test_a_node_that_cannot_tell_who_is_excluded_approves_nothing(node, data, loss):
    node.command("exclude", IDS[0])
    if loss == "register":
        shutil.rmtree(node.home.folder / REGISTERS)
    else:
        (node.home.folder / PATIENT_KEY).with_suffix(".checksum").unlink()
        (node.home.folder / PATIENT_KEY).write_bytes(bytes(range(32)))
    assert "--anew" in node.approve(data, status=2).err
    assert "--anew" in node.command("status", status=1).out
    # Under another key, the node cannot tell that it once had the id.
    node.command("exclude", IDS[0], "--anew", status=2 if loss == "key" else 0)
    if loss == "key":
        node.update(data, "--anew")
    assert "register was lost" in node.command("lookup", IDS[0]).out
    node.approve(data)
    assert patients_of(node) == IDS[1:]


def test_a_damaged_file_list_does_not_stand_in_the_way(node, data):
    node.approve(data)
    (path,) = (node.home.folder / "file-lists").iterdir()
    content = path.read_bytes()
    path.write_bytes(b"")
    assert "The exclusion holds" in node.command("exclude", IDS[0]).err
    path.write_bytes(content)
    assert "is excluded since" in node.command("lookup", IDS[0]).out
    node.command("exclude", IDS[0])
    assert not holders(node.folder, b"00417")
    assert "Study study" in node.command("lookup", IDS[0]).out


def test_the_lookup_counts_only_releases_that_could_hold_the_patient(node, data):
    def release(number, exclusions):
        with closing(node.home.ledger()) as ledger:
            values = {"stage": "statistics", "hospitals": 3, "sha256": "0" * 64, "exclusions": exclusions}
            ledger.record(Release(digest=node.digest, round=number, **values))

    node.approve(data)
    assert "No release has used them" in node.command("lookup", IDS[0]).out
    release(1, 0)
    node.command("exclude", IDS[0])
    release(2, 0)  # It was under way.
    release(3, 1)
    first, second, nobody = histories(node.home, [*IDS[:2], "Nobody-1"])
    assert [use.releases for history in (first, second) for use in history.studies] == [2, 3]
    assert (bool(first.excluded_at), second.excluded_at, second.datasets, nobody.studies) == (True, None, ["scans"], [])
    assert f"({node.digest[:12]})" in node.command("lookup", IDS[0]).out


@pytest.fixture
def running_study(site, tmp_path, tiny_backbone):
    data = write_cells(tmp_path / "data", patients=12, images_each=2)
    site.enrol("abc", data)
    for name in "abc":
        site.connect(name)
    study = site.study(classes=list(CLASSES), model__name=str(tiny_backbone), model__image_size=32)
    site.approve(study)
    with closing(site.nodes["a"].ledger()) as ledger:
        files = site.nodes["a"].file_list(ledger.accounts()[study.digest].approval).files
    return study, files[0].patient, [file.path for file in files if file.patient == files[0].patient]


def features(home):
    (path,) = home.cache.glob("features-*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT key, vector FROM features"))


def test_the_features_go_and_the_server_sees_no_change(site, running_study):
    (study, patient, paths), home = running_study, site.nodes["a"]
    roster, before = [key_of(site, name, study) for name in "abc"], features(home)
    own = {key: vector for key, vector in before.items() if any(owner_tag(path) in key for path in paths)}
    assert len(own) == 2
    first = ask(site, "a", ROUND, Round(digest=study.digest, stage="statistics", number=1, roster=roster))
    exclude(home, [patient])
    second = ask(site, "a", ROUND, Round(digest=study.digest, stage="statistics", number=2, roster=roster))
    assert (second[0], len(second[1])) == (first[0], len(first[1]))
    assert json.loads(ask(site, "a", OFFER, payload=study.document)[0]) == roster[0].model_dump()
    assert [entry.exclusions for _, entry in home.ledger().entries() if isinstance(entry, Release)] == [0, 1]
    assert features(home).keys() == before.keys() - own.keys()
    for trace in (*own.values(), *(key.encode() for key in own), patient.encode()):
        assert not holders(home.folder, trace)


def test_features_that_are_embedded_after_the_exclusion_go_too(site, running_study, monkeypatch):
    (study, patient, paths), home, prepare = running_study, site.nodes["a"], preparation.prepare

    def excluded_meanwhile(*arguments):
        exclude(home, [patient])
        return prepare(*arguments)

    monkeypatch.setattr(preparation, "prepare", excluded_meanwhile)
    key_of(site, "a", study)
    assert len(keys := features(home)) >= 22
    assert not [key for key in keys for path in paths if owner_tag(path) in key]


def test_a_prepared_node_that_loses_its_register_releases_nothing(site, running_study):
    (study, patient, _), home = running_study, site.nodes["a"]
    request = Round(digest=study.digest, stage="statistics", number=1, roster=[key_of(site, n, study) for n in "abc"])
    exclude(home, [patient])
    shutil.rmtree(home.folder / REGISTERS)
    assert ask(site, "a", ROUND, request) == ask(site, "a", OFFER, payload=study.document) == Refusal.LOCAL_FAULT
    assert home.ledger().accounts()[study.digest].releases == 0


def test_an_erased_scan_is_overwritten_in_its_file():
    scans, pixels = Scans(2, None), np.full((1, 1, 4, 4), 0.625, np.float32)
    for place in (0, 1):
        scans[place] = Scan(None, pixels + place, pixels + place, np.zeros((1, 4, 4), np.uint16))
    scans.erase(0)
    scans._file.seek(0)
    content = scans._file.read()
    assert (pixels.tobytes() in content, (pixels + 1).tobytes() in content) == (False, True)


def test_a_workbook_with_two_sheets_needs_a_choice(tmp_path):
    book = openpyxl.Workbook()
    for row in (["when", "patient"], ["May", "A-1"]):
        book.active.append(row)
    book.create_sheet("later").append(["B-2"])
    book.save(path := tmp_path / "ids.xlsx")
    with pytest.raises(UserError, match="--sheet"):
        read_ids(path)
    assert read_ids(path, "later") == ["B-2"]


def test_an_id_that_changed_after_approval_is_pointed_out(node, data):
    node.approve(data)
    node.update(write_patients(data, "New-1", "New-2", *IDS[2:]))
    node.approve(data)
    assert f"same images under '{IDS[0]}', who are NOT excluded" in node.command("exclude", "New-1").err
    assert "has ids that scans no longer has" in node.command("exclude", "New-9", "--allow-unknown").err


def test_features_go_even_if_a_later_export_has_reused_the_files_name(node, data):
    node.approve(data)
    shutil.move(data / "3.png", data / "0.png")
    node.update(write_patients(data, IDS[3], *IDS[1:3]))
    node.approve(data)
    keys = [f"{'a' * 64} {owner_tag(data / name)}" for name in ("0.png", "1.png")]
    with closing(FeatureCache(node.home.cache, "b" * 32)) as cache:  # The studies' files have that text.
        cache.put(dict.fromkeys(keys, np.ones(4)))
    with closing(FeatureCache(node.home.cache, "d" * 32)) as of_a_closed_study:
        of_a_closed_study.put(dict.fromkeys(keys, np.ones(4)))
    node.command("exclude", IDS[0])
    assert list(features(node.home)) == keys[1:]


def test_a_study_that_was_prepared_under_another_key_is_prepared_again(site, running_study):
    (study, patient, _), home = running_study, site.nodes["a"]
    request = Round(digest=study.digest, stage="statistics", number=1, roster=[key_of(site, n, study) for n in "abc"])
    (home.folder / PATIENT_KEY).with_suffix(".checksum").unlink()
    (home.folder / PATIENT_KEY).write_bytes(bytes(range(32)))
    exclude(home, [patient])
    assert ask(site, "a", ROUND, request) == Refusal.PREPARING
