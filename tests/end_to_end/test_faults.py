"""Faults of the machine. bench/faults.py makes the same kills many more times."""

import os
import subprocess

import pytest

from dopafed_common.wire.messages import OFFER, ROUND, Refusal, Round
from faults import one_run
from local_site import ask, key_of


def test_random_kills_cost_rounds_and_nothing_else(tmp_path):
    counts = one_run(tmp_path, max_kills=5, seed=4)
    assert counts["of the server"]
    assert counts["of a hospital"]


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "site" / "a"
    folder.mkdir(parents=True)
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", folder]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_stops_a_node_before_it_releases_anything(small_disk, site, few_cells, caplog):
    site.enrol("abc", few_cells)
    site.approve(study := site.study())
    for name in "abc":
        site.connect(name)
    request = Round(digest=study.digest, stage="statistics", number=1, roster=[key_of(site, n, study) for n in "abc"])
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(2**25))

    assert ask(site, "a", ROUND, request) == ask(site, "a", OFFER, payload=study.document) == Refusal.LOCAL_FAULT
    assert "is full" in caplog.text
    assert site.nodes["a"].ledger().accounts()[study.digest].releases == 0
    (small_disk / "ballast").unlink()
    assert len(ask(site, "a", ROUND, request)[1]) == 8 * study.terms.stage("statistics").dimension
    assert site.nodes["a"].ledger().accounts()[study.digest].releases == 1
