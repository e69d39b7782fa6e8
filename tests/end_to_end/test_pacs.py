"""`data pull` and `predict --store`, against a real Orthanc."""

import csv
import http.server
import io
import json
import ssl
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import highdicom
import numpy as np
import pydicom
import pytest
import requests
from pydicom import uid

from dicoms import write_dicom
from dopafed_client.node.join import init
from dopafed_common.data.listing import read_listing
from dopafed_common.data.records import files_of
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.reports.folder import MODEL
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from finished import write_finished
from orthanc import MOVE_PORT, PASSWORD, USER, faults_in, needs_orthanc, only_loopback, running_orthanc
from programs import in_process
from scans import phantom, write_series

pytestmark = needs_orthanc
MOVE = "--move-listen", f"127.0.0.1:{MOVE_PORT}"
TABLE = "Accession No;MRN;label;note\nA1;007;clear;=1+1\nA2;008;lump;-4\n"


def write_exam(folder, number, patient, accession=None, **tags):
    """A series of lungs, in JPEG-LS, and one of the abdomen, a localizer and a report."""
    study, scan = f"1.2.{number}", phantom(number, (3, 20, 24))
    ids = {"PatientID": patient, "AccessionNumber": accession or f"A{number}", "StudyInstanceUID": study}
    ids |= {"PatientName": "Müller^Zoë", "SpecificCharacterSet": "ISO_IR 192", "FrameOfReferenceUID": f"{study}.9"}
    ids |= {"StudyDate": "20200101", "StudyTime": "1200", "StudyID": "1", "SliceThickness": 2.5} | tags
    lungs = {"SeriesInstanceUID": f"{study}.1", "SeriesDescription": "Lung"}
    paths = write_series(folder / study / "1", scan, uid.JPEGLSLossless, **ids | lungs)
    paths += write_series(
        folder / study / "2", scan[:2], SeriesInstanceUID=f"{study}.2", SeriesDescription="Abd", **ids
    )
    others = {"3": {"Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "4": {"Modality": "SR"}}
    for name, own in others.items():
        paths.append(
            write_dicom(folder / study / name / "0", scan[:, 9], SeriesInstanceUID=f"{study}.{name}", **ids | own)
        )
    return paths


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orthanc")
    with only_loopback(), running_orthanc(folder) as orthanc:
        for exam in ((1, "007"), (2, "008"), (3, "008"), (4, "009", "TWICE"), (5, "010", "TWICE")):
            orthanc.take(write_exam(folder, *exam))
        yield orthanc


def pull(folder, table, url, *options, status=0):
    (folder / "table.csv").write_text(table)
    printed = in_process(
        "data", "pull", folder / "table.csv", "--from", url, "--out", folder / "out", "--json", *options, status=status
    )
    return json.loads(printed.out) if printed.out else printed.err


def exams_in(folder):
    records = read_listing(folder / "out").records
    return sorted((one.patient, one.label, len(files_of(one.path))) for one in records)


@pytest.mark.parametrize("way", ["web", "get", "move"])
def test_a_pull_gives_a_dataset_with_the_files_as_stored_and_fetches_only_what_is_new(pacs, way, tmp_path):
    source = {"web": [pacs.web], "get": [pacs.dimse], "move": [pacs.dimse, *MOVE]}[way]
    first = pull(tmp_path, TABLE, *source, "--series", "lung")
    assert (first["pulled_rows"], first["fetched"], first["files"]) == (2, 2, 6)
    assert exams_in(tmp_path) == [("007", "clear", 3), ("008", "lump", 3)]
    for original in map(pydicom.dcmread, (pacs.folder / "1.2.1/1").iterdir()):
        pulled = pydicom.dcmread(tmp_path / f"out/images/1.2.1/1.2.1.1/{original.SOPInstanceUID}.dcm")
        assert (pulled, pulled.file_meta.TransferSyntaxUID) == (original, uid.JPEGLSLossless)
    assert ',"=""=1+1"""' in (tmp_path / "out/labels.csv").read_text()
    second = pull(tmp_path, TABLE, *source)
    assert (second["present"], second["fetched"]) == (2, 4)
    assert exams_in(tmp_path) == [("007", "clear", 5), ("008", "lump", 5)]


@pytest.mark.parametrize("way", ["web", "dimse"])
def test_rows_that_cannot_be_trusted_are_named_and_the_others_are_pulled(pacs, way, tmp_path):
    causes = {"A*": "wildcard", "A?": "wildcard", "A1\\A2": "wildcard", "": "has no Accession", "../A1": "no exam with"}
    causes |= {
        "a2": "no exam with",
        "A1,A2": "no exam with",
        "TWICE": "several patients",
        "A3": "another id than '007'",
    }
    table = "accession,patient,label\nA1,7,clear\n" + "".join(f'"{key}",007,lump\n' for key in causes)
    found = pull(tmp_path, table, getattr(pacs, way), "--series", "abd", status=2)
    for line, (words, problem) in enumerate(zip(causes.values(), found["problems"], strict=True), 3):
        assert problem.startswith(f"line {line}: ")
        assert words in problem
    assert [path.name for path in (tmp_path / "out/images").iterdir()] == ["1.2.1"]


def test_a_node_takes_a_pull_by_patient_and_an_excluded_one_is_deleted_and_not_asked_for(pacs, tmp_path):
    init(tmp_path / "home", "north")
    home, by_patient = ("--home", tmp_path / "home"), "mrn,label\n007,clear\n008,lump\n"
    pull(tmp_path, by_patient, pacs.web, *home)
    assert exams_in(tmp_path) == [("007", "clear", 5), ("008", "lump", 5), ("008", "lump", 5)]
    in_process("node", "add", "scans", tmp_path / "out", "--epsilon-cap", "8", *home)
    in_process("node", "exclude", "8", *home)
    with meddling(pacs) as (url, asked):
        found = pull(tmp_path, by_patient, url, *home)
    assert (found["excluded_lines"], found["deleted"]) == ([3], 2)
    assert asked
    assert not any("008" in path for path in asked)
    found = pull(tmp_path, "StudyInstanceUID,label\n1.2.1,clear\n1.2.2,lump\n", pacs.dimse, *home)
    assert (found["excluded_lines"], found["fetched"], exams_in(tmp_path)) == ([3], 0, [("007", "clear", 5)])
    assert [path.name for path in (tmp_path / "out/images").iterdir()] == ["1.2.1"]
    in_process("node", "update", "scans", *home)

    assert "Give its --home" in pull(tmp_path, by_patient, pacs.web, status=2)
    run, image = write_finished(tmp_path / "home/node/runs/first"), next((pacs.folder / "1.2.2/2").iterdir())
    assert predicted(run, image, "--store", pacs.web)[0]["stored"] == "excluded patient"

    pull(tmp_path, "accession,patient,label\nA1,PS1,clear\n", pacs.web, "--own-ids", *home)
    pull(tmp_path, "study uid,label\n1.2.4,clear\n", pacs.web, "--series", "abd", *home)
    in_process("node", "exclude", "PS1", "--allow-unknown", *home)
    assert pull(tmp_path, "study uid,label\n1.2.4,clear\n", pacs.web, "--series", "abd", *home)["deleted"] == 1

    (tmp_path / "out/labels.csv").write_text("edited")
    assert "has been edited" in pull(tmp_path, by_patient, pacs.web, *home, status=2)


def test_two_patients_under_one_study_uid_are_not_pulled_as_one(pacs, tmp_path):
    pacs.take(write_exam(tmp_path, 7, "012")[3:5])
    pacs.take(write_series(tmp_path / "other", phantom()[:2], PatientID="013", StudyInstanceUID="1.2.7"))
    for table, words in (
        ("accession,label\nA7,a", "another PatientID"),
        ("study uid,label\n1.2.7,a", "several patients"),
    ):
        assert words in pull(tmp_path, table, pacs.web, status=2)["problems"][0]
    assert "013" not in {pydicom.dcmread(path).PatientID for path in (tmp_path / "out").rglob("*.dcm")}


@contextmanager
def meddling(pacs, cut=0, token=None, certificate=None, failing=None):
    """A gateway that gives one match on each page, may want a token or TLS, and may end a series early."""
    asked = []

    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if token and self.headers["Authorization"] != f"Bearer {token}":
                return self.send_error(401)
            if failing and failing in self.path:
                return self.send_error(500)
            url, is_search = urlsplit(self.path), "json" in self.headers["Accept"]
            query = [*parse_qsl(url.query), *[("limit", 1)] * is_search]
            passed = {name: self.headers[name] for name in ("Accept", "Authorization")}
            with requests.Session() as session:
                session.trust_env = False
                reply = session.get(pacs.web + url.path, params=query, headers=passed)
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
            self.end_headers()
            self.wfile.write(reply.content[:-cut] if cut and not is_search else reply.content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as server:
        url = f"http://localhost:{server.server_port}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            server.socket, url = context.wrap_socket(server.socket, server_side=True), url.replace(":", "s:", 1)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield url, asked
        finally:
            server.shutdown()


def test_pages_are_followed_and_half_a_series_is_never_kept(pacs, tmp_path, monkeypatch):
    table = "accession,label\nA1,clear\nA2,lump\n"
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    with meddling(pacs, cut=300) as (url, _):
        assert "only 1 of the 2 instances" in pull(tmp_path, table, url, "--series", "abd", status=2)["problems"][0]
    assert not list(tmp_path.rglob("*.dcm"))
    (tmp_path / "token").write_text("s3cret\r\n")
    with meddling(pacs, token="s3cret") as (url, _):
        assert "HTTP 401" in pull(tmp_path, table, url, status=2)
        pull(tmp_path, table, url, "--token-file", tmp_path / "token")
    assert exams_in(tmp_path) == [("007", "clear", 5), ("008", "lump", 5)]
    assert "does not answer" in pull(tmp_path, table, url, status=1)
    with meddling(pacs, failing="A2") as (url, _):
        assert "HTTP 500, so the row stays" in pull(tmp_path, table, url, status=2)["problems"][0]
    assert "DICOMweb root" in pull(tmp_path, table, pacs.web.removesuffix("-web"), status=2)
    assert len(exams_in(tmp_path)) == 2


def test_a_series_that_grows_is_completed_and_one_that_the_pacs_has_lost_is_set_aside(pacs, tmp_path):
    paths, table = write_exam(tmp_path, 6, "011"), "accession,label\nA6,lump\nA1,clear\n"
    stored = pacs.take(paths[1:])
    pull(tmp_path, table, pacs.web)
    pacs.take(paths[:1])
    pacs.call("DELETE", f"/series/{stored[2]['ParentSeries']}")
    found = pull(tmp_path, table, pacs.web)
    assert (found["fetched"], found["set_aside"], exams_in(tmp_path)[1]) == (1, 1, ("011", "lump", 3))
    assert len(list((tmp_path / "out/.gone").rglob("*.dcm"))) == 2


def test_tls_needs_the_hospitals_authority_and_no_secret_is_shown(pacs, tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("DOPAFED_PACS_PASSWORD", PASSWORD)
    table, user, authority = "accession,label\nA1,clear\n", ("--user", USER), ("--ca-file", tmp_path / "ca.pem")
    own = *authority, "--certificate", tmp_path / "host.crt", "--key", tmp_path / "host.key"
    with (
        running_orthanc(tmp_path, has_tls=True) as secure,
        meddling(secure, certificate=tmp_path / "host.pem") as (web, _),
    ):
        secure.take(write_exam(tmp_path, 1, "007"))
        refusals = {
            "TLS with the PACS has failed": [web, *user],
            "use the name that the certificate has": [web.replace("localhost", "127.0.0.1"), *user, *authority],
            "HTTP 401": [web, *authority],
            "may have no @": [web.replace("//", f"//{USER}:{PASSWORD}@")],
            "unencrypted": ["http://10.44.0.1/dicom-web", *user],
            "refuses DOPAFED": [secure.dimse.replace("ARCHIVE", "OTHER"), *own],
        }
        for words, options in refusals.items():
            error = pull(tmp_path, table, *options, status=2)
            assert words in error
            assert PASSWORD not in error
        assert "--ca-file" in pull(tmp_path, table, secure.dimse, *own[2:], status=1)
        assert pull(tmp_path, table, web, *user, *authority, "--series", "lung")["files"] == 3
        assert pull(tmp_path, table, secure.dimse, *user, *own, "--series", "abd")["files"] == 2
        assert pull(tmp_path, table, secure.dimse, *own, *MOVE)["files"] == 1
    assert "pa55" not in caplog.text


def run_of(folder, settings):
    """A run folder with an untrained model of these settings."""
    plan = Plan().changed(settings | {"hospitals": list("abc")})
    spec = model_spec(plan, 0, Machine())
    network = build(spec, plan.task.objective.outputs(len(plan.classes)))
    (write_finished(folder) / MODEL).write_bytes(Classifier(spec, plan.classes, weights_of(network)).encoded())
    return folder


def predicted(*arguments, status=0):
    return list(csv.DictReader(io.StringIO(in_process("predict", *arguments, status=status).out)))


@pytest.mark.parametrize(("per", "way", "study"), [("volume", "web", "1.2.4"), ("image", "dimse", "1.2.5")])
def test_a_mask_is_stored_once_as_a_valid_seg_with_its_codes(
    pacs, tiny_backbone, per, way, study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = {"task": "segmentation", "classes": ["liver", "Läsion", "rest"], "model.name": str(tiny_backbone)}
    settings |= {
        "model.per": per,
        "model.image_size": 32,
        "codes": {"Liver": "SCT:10200004", "Läsion": "SCT:108369006"},
    }
    command = run_of(tmp_path / "run", settings), pacs.folder / study, "--series", "abd", "--store", getattr(pacs, way)
    count = {"volume": 1, "image": 2}[per]
    assert [row["stored"] for row in predicted(*command)] == ["stored"] * count
    assert [row["stored"] for row in predicted(*command)] == ["already stored"] * count
    segs = pacs.instances(Modality="SEG", StudyInstanceUID=study)
    assert len(segs) == count
    seg = segs[0]
    assert faults_in(seg, tmp_path) == []
    assert (seg.SeriesDescription, seg.ContentQualification) == ("test: research, not for diagnosis", "RESEARCH")
    assert (seg.ManufacturerModelName, seg.PatientName) == ("test", "Müller^Zoë")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == f"{study}.2"
    described = map(highdicom.seg.Segmentation.from_dataset(seg).get_segment_description, (1, 2, 3))
    assert [(one.segmented_property_category.meaning, one.segmented_property_type.meaning) for one in described] == [
        ("Anatomical Structure", "Liver"),
        ("Morphologically Abnormal Structure", "Neoplasm"),
        ("Tissue", "Tissue"),
    ]
    assert pull(tmp_path, f"study uid,label\n{study},clear\n", pacs.web, "--series", "none|abd")["fetched"] == 1


def test_a_label_and_a_risk_are_stored_as_reports_and_an_input_with_a_warning_is_not(pacs, tmp_path):
    blank = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.8", "PatientID": "008"}
    write_dicom(tmp_path / "in/blank.dcm", np.zeros((8, 8), np.uint8), **blank)
    run, store = write_finished(tmp_path / "run"), ("--store", pacs.dimse)
    image = next((pacs.folder / "1.2.3/2").iterdir())
    rows = predicted(run, image, tmp_path / "in", "--always-answer", *store)
    assert [(row["stored"], bool(row["warning"])) for row in rows] == [("stored", False), ("", True)]
    assert predicted(run, image, "--store", pacs.web)[0]["stored"] == "already stored"
    (report,) = pacs.instances(SeriesDescription="test:*", StudyInstanceUID="1.2.3")
    assert faults_in(report, tmp_path) == []
    (group,) = highdicom.sr.ComprehensiveSR.from_dataset(report).content.get_image_measurement_groups()
    assert [one.value for one in group.get_measurements()] == pytest.approx(
        list(map(float, list(rows[0].values())[2:5])), abs=1e-5
    )
    assert rows[0]["label"].removeprefix("'") in [item.get("TextValue") for item in group[0].ContentSequence]
    assert report.VerificationFlag == "UNVERIFIED"

    settings = {"task": "survival", "classes": ["death"], "spans": [1, 5], "measured_in": "years", "model.per": "exam"}
    risky = run_of(tmp_path / "risky", settings | {"model.name": "cnn", "model.image_size": 8})
    (row,) = predicted(risky, pacs.folder / "1.2.2", *store)
    (report,) = pacs.instances(SeriesDescription="test:*", StudyInstanceUID="1.2.2")
    assert faults_in(report, tmp_path) == []
    assert row["label"] in str(report.ContentSequence[-1].ContentSequence[0].ContentSequence[-2].TextValue)

    write_dicom(tmp_path / "anonymous.dcm", phantom()[0], **blank | {"PatientID": "anonymous"})
    assert "anonymised copy" in in_process("predict", run, tmp_path / "anonymous.dcm", *store, status=2).err
