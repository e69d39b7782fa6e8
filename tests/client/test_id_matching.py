"""Ids as an operator mistypes or pastes them, and ids in the ledger's notes."""

import os
import pty
import subprocess
from contextlib import closing

import pytest

import dopafed
from dopafed_client.consent import exclusion
from dopafed_client.consent.patient_ids import match_ids, refuse_id
from dopafed_common.data.identity import normalised
from dopafed_common.errors import UserError
from lone_node import LoneNode, write_patients
from programs import COMMAND, HUNG

IDS = ["00003", "00099", "00100", "00101"]


@pytest.fixture
def node(tmp_path):
    node = LoneNode(tmp_path / "home")
    node.add(data := write_patients(tmp_path / "scans", *IDS))
    node.approve(data)
    return node


def exclusions(node):
    with closing(node.home.ledger()) as ledger:
        return len(ledger.exclusions())


def among(*ids):
    return lambda patient: normalised(patient) in map(normalised, ids)


@pytest.mark.parametrize(
    ("typed", "matched", "unknown"),
    [
        (["99", "0O1O0", "0010l"], ["99"], {"0O1O0": ["00100"], "0010l": ["00101"]}),
        (["00099 00100\u00a000101"], [], {"00099 00100\u00a000101": ["00099", "00100", "00101"]}),
        (["00099/00100", "MRN 00101"], [], {"00099/00100": ["00099", "00100"], "MRN 00101": ["00101"]}),
        (["1. 00099", "2) 00100", "(3) 00101", "4. 00777"], ["00099", "00100", "00101"], {"00777": []}),
        (["\u2022 00099", "- 00100"], ["\u2022 00099", "- 00100"], {}),
    ],
)
def test_slips_are_pointed_out_and_a_numbered_list_is_read(typed, matched, unknown):
    matches = match_ids(typed, among(*IDS))
    assert (matches.matched, matches.unknown) == (matched, unknown)


@pytest.mark.parametrize(("typed", "ids"), [("1 2", ["1", "2", "12"]), ("1. 11", ["1-11", "11"])])
def test_a_line_that_names_other_patients_in_another_reading_is_refused(typed, ids):
    with pytest.raises(UserError, match="could be one"):
        match_ids([typed], among(*ids))


def test_without_a_terminal_an_unknown_id_fails_the_command_every_time(node):
    for _ in range(2):
        said = node.command("exclude", "0O099", status=2)
        assert said.out.splitlines()[:2] == [
            "Ids that match NO patient of this node (1):",
            "  '0O099' (Did you mean '00099'?)",
        ]
        assert "No patient of this node was excluded" in said.out
        assert "Excluded" not in said.out
    assert node.patients() == IDS
    assert "Did you mean '00099'?" in node.command("lookup", "0O099").out


def test_all_ids_are_listed_and_those_that_match_are_excluded_whatever_the_status(node, tmp_path):
    late = [f"Late-{number}" for number in range(30)]
    (path := tmp_path / "ids.txt").write_text("\n".join(["1. 00099", "2. 00100", *late]))
    said = node.command("exclude", "--file", path, status=2).out
    assert all(repr(patient) in said.partition("Excluded 2 patients.")[0] for patient in [*late, "00099", "00100"])
    assert node.patients() == ["00003", "00101"]
    assert "2 were excluded already" in node.command("exclude", "--file", path, "--allow-unknown").out


@pytest.mark.parametrize(("answer", "status", "left"), [(b"\n", 2, IDS), (b"y\n", 0, IDS[:3])])
def test_a_terminal_is_asked_before_anybody_is_excluded(node, answer, status, left):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = [*COMMAND, "node", "exclude", "00101", "0O099", "--home", str(node.folder)]
    done = subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.DEVNULL, timeout=HUNG)
    os.close(terminal)
    shown = b""
    while b"[y/N]" not in shown:
        shown += os.read(keyboard, 4096)
    os.close(keyboard)
    assert b"Did you mean '00099'?" in shown
    assert (done.returncode, node.patients()) == (status, left)


def test_python_warns_of_an_unknown_id_or_asks(node):
    hospital, asked = dopafed.Node(node.folder), []
    with pytest.raises(UserError, match="Nobody was excluded"):
        hospital.exclude(["00101", "0O099"], confirm=asked.append)
    assert (asked, exclusions(node)) == ([["0O099"]], 0)
    for _ in range(2):
        with pytest.warns(UserWarning, match="0O099"):
            outcome = hospital.exclude("00101\n0O099")
        assert (outcome["matched"], outcome["unknown"]) == (["00101"], ["0O099"])
    assert node.patients() == IDS[:3]


def test_an_exclusion_whose_purge_fails_is_said_to_hold(node, monkeypatch):
    def fail(*_):
        raise OSError("The disk has gone.")

    monkeypatch.setattr(exclusion, "purge", fail)
    assert "The exclusion holds" in node.command("exclude", "00099").err
    assert "00099" not in node.patients()


UUID = "3f2b8c1e-9d4a-4b7e-8a61-0c5d2e7f9a13"
KNOWN = among(*map(str, range(1, 3000)), "Mrn-417", "TCGA-A1-A0SB-01Z-00-DX1", UUID, "12-05-03")


@pytest.mark.parametrize(
    "note",
    [
        *("Letter of 3 May", "Letter of 03 May 2026", "Brief vom 3. Mai 2026", "The patient (May 3rd, 2026)"),
        *("Minute 4 of 2026-05-03, 14:45", "Board of 3.5.2026, item 7", "EC 12/26", "2 patients wrote in 2026"),
        *("Approved at ε = 2.75", "Study 4f151a5b"),
    ],
)
def test_a_date_or_a_small_number_in_a_note_is_no_id(note):
    refuse_id(note, KNOWN)


@pytest.mark.parametrize(
    ("note", "found"),
    [
        *[("Letter of 00099", "00099"), ("99 has written", "99"), ("Letter of 3 May from 00003", "00003")],
        *[("Patient 3 has written", "3"), ("ID: 7", "7"), ("7", "7"), ("Letter of 2014", "2014")],
        *[("See 00099_left.png", "00099"), ("For PAT00099", "00099"), ("00099,00100", "00099")],
        *[("Asked by mrn 0417.", "mrn 0417"), (f"For {UUID}", UUID), ("Of 12-05-03", "12-05-03")],
        *[("tcga-a1-a0sb-01z-00-dx1 left", "tcga-a1-a0sb-01z-00-dx1"), ("Of \u0669\u0669", "\u0669\u0669")],
    ],
)
def test_an_id_in_a_note_is_found(note, found):
    with pytest.raises(UserError, match=f"without '{found}'"):
        refuse_id(note, KNOWN)


def test_no_decision_takes_a_note_with_a_known_id(node, tmp_path):
    node.command("exclude", "00003", "--note", "Letter of 3 May")
    node.command("exclude", "Late-77", "--allow-unknown")
    before, waiting = node.statement()["entries"], node.digest
    for command in (["withdraw", waiting], ["decline", node.propose().digest], ["exclude", "00100"]):
        for patient in ("00099", "00003", "Late-77"):
            assert "must hold no patient id" in node.command(*command, "--note", f"For {patient}", status=2).err
    assert "without '3'" in node.command("exclude", "00003", "--note", "Letter from 3", status=2).err
    other = write_patients(tmp_path / "eyes", "Eye-51", "Eye-52")
    assert "without 'Eye-51'" in node.add(other, "--other-numbering", "scans=See Eye-51", status=2).err
    assert node.statement()["entries"] == before
