"""What a node approves and reads of a study with channels."""

import json
from contextlib import closing

import numpy as np
import pytest

from dopafed_client.boundary.cohort import load_cohort
from dopafed_client.boundary.faults import Presence
from dopafed_client.boundary.file_list import FileList
from dopafed_client.catalogue.stored import Catalogue, read_catalogue
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from lone_node import LoneNode, write_table
from scans import phantom, write_nifti

STUDY = {"model__channels": ["T1", "T1c", "FLAIR"]}
SEQUENCES = {"p": "t1 t1ce flair adc", "q": "T1w dunkel", "r": "t1 t1n", "s": "dwi"}


@pytest.fixture
def added(tmp_path):
    data, rows = tmp_path / "data", []
    for patient, sequences in SEQUENCES.items():
        for sequence in sequences.split():
            path = write_nifti(data / f"{patient}_{sequence}.nii", phantom(len(rows)))
            rows.append([path.name, "x", patient, patient])
    node = LoneNode(tmp_path / "home")
    node.add(write_table(data, *rows, header="file,label,patient,exam"))
    return node, data


def test_an_approval_fixes_which_file_is_which_and_says_what_is_missing(added):
    node, data = added
    node.propose(**STUDY)
    assert "Channels: T1, T1c, FLAIR; one that an example lacks counts as all zeros" in node.command("review").out
    node.approve(data, "--channel-alias", "dunkel=FLAIR", **STUDY)
    said = " ".join(node.command("review", node.digest).out.split())
    assert "2 candidates for the channel 'T1'" in said
    assert "none of the study's channels" in said
    assert "'T1c' is missing in 1 of 2 examples" in said
    assert "1 of other series" in said
    with closing(node.home.ledger()) as ledger:
        files = node.home.file_list(ledger.accounts()[node.digest].approval)
    assert [file.channels for file in files.files] == [(("FLAIR",), ("T1",), ("T1c",)), (("T1",), ("FLAIR",))]

    def inputs():
        reader = InputReader(node.home.proposal(node.digest).terms.model.input, Machine())
        cohort = load_cohort(files, reader, "patient", silent, Presence(files))
        return np.stack([cohort.inputs[group][0].numpy() for group in cohort.groups])

    before = inputs()
    assert [[plane.any() for plane in one] for one in before] == [[True, True, True], [True, False, True]]

    (data / "q_dunkel.nii").rename(data / "q_a.nii")
    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("dunkel", "a"))
    node.update(data)
    with closing(node.home.ledger()) as ledger:
        files = node.home.file_list(ledger.accounts()[node.digest].approval)
    assert np.array_equal(inputs(), before)


def test_a_catalogue_and_a_list_of_files_from_before_channels_open(added):
    node, data = added
    with closing(node.home.ledger()) as ledger:
        images = read_catalogue(node.home, ledger, data.name)
    assert images[0].channels == ("t1",)
    rows = [
        row[: images[0]._fields.index("channels")] for row in json.loads(Catalogue(images=images).encoded())["images"]
    ]
    old = json.dumps({"format": 1, "images": rows}, separators=(",", ":")).encode()
    assert Catalogue.checked(old, "It").images == [image._replace(channels=()) for image in images]

    node.approve(data, model__per="volume")
    files = FileList(files=list(node.frozen().values()))
    assert FileList.read(files.encoded().replace(b'"format": 4', b'"format": 3'), "It") == files
