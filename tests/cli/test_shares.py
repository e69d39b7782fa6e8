"""How a simulation deals out its data."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dicoms import write_dicom
from dopafed.simulation.shares import at_random, by_column, share_out
from dopafed_common.data.listing import Listing, read_listing, with_splits
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Layout, Record
from dopafed_common.errors import UserError

RECORDS = [Record(Path(f"{p}-{i}.png"), "ab"[p % 2], f"p{p}") for p in range(2000) for i in range(2)]


def places(records, concentration=None, seed=0):
    listing = with_splits(Listing(Path(), records, Layout(has_patients=True)), seed)
    shares = [listing.split("test"), *at_random(listing.split("train"), 4, concentration, seed)]
    return {(record.patient, place) for place, share in enumerate(shares) for record in share}


@pytest.mark.parametrize("concentration", [None, 0.3])
def test_a_patient_has_one_place_which_no_other_patient_affects(concentration):
    everyone = places(RECORDS, concentration)
    assert len(everyone) == 2000
    assert places(RECORDS[:1000:-1], concentration) < everyone
    assert places(RECORDS, concentration, seed=1) != everyone


def test_even_shares_are_even():
    assert list(Counter(place for _, place in places(RECORDS)).values()) == pytest.approx([400] * 5, rel=0.15)


def test_a_small_concentration_skews_the_classes():
    def skew(concentration):
        shares = at_random(RECORDS, 10, concentration, 0)
        return sum(abs(len(share) - 2 * sum(r.label == "a" for r in share)) for share in shares) / len(RECORDS)

    assert skew(0.1) > 0.4 > 0.15 > skew(1000)


def test_without_ids_one_picture_in_two_formats_is_in_one_split(cells, tmp_path):
    (tmp_path / "a").mkdir()
    for path in sorted((cells / "images").iterdir())[:60]:
        for suffix in (".png", ".bmp"):
            Image.open(path).save(tmp_path / "a" / path.with_suffix(suffix).name)
    splits = {(record.path.stem, record.split) for record in with_splits(read_listing(tmp_path), 0).records}
    assert len(splits) == 60
    assert {split for _, split in splits} == {"train", "test"}


def test_a_column_may_not_put_one_patient_at_two_hospitals():
    records = [replace(record, extra=part) for record, part in zip(RECORDS, "xxxy", strict=False)]
    assert {value: len(share) for value, share in by_column(records, "body_part", "image").items()} == {"x": 3, "y": 1}
    with pytest.raises(UserError, match="patient 'p1'"):
        by_column(records, "body_part", "patient")


def test_flags_override_the_study_file(cells, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text('hospitals = ["x", "y", "z"]\n[privacy]\nepsilon = 1\ndelta = 1e-6')
    assert list(share_out(cells, study, None, "iid", {}).shares) == ["x", "y", "z"]
    plan = share_out(cells, study, 6, "iid", {"privacy.epsilon": 2.0, "privacy.colluders": 4}).plan
    assert (plan.privacy.epsilon, plan.privacy.delta, plan.privacy.quorum, len(plan.hospitals)) == (2, 1e-6, 5, 6)


def test_an_export_with_one_id_for_everyone_is_not_shared_out_as_one_patient(tmp_path):
    for number in range(6):
        write_dicom(tmp_path / "ab"[number % 2] / str(number), np.full((2, 2), number, np.uint8), PatientID="ANON")
    with pytest.raises(UserError, match="have one patient id"):
        share_out(tmp_path, None, 3, "iid", {})
    assert (
        share_out(tmp_path, None, 3, "iid", {}, reading=ReadOptions(patient_column="none")).plan.privacy.unit == "image"
    )
