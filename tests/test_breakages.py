"""bench/breakages.py is too slow for every run of the tests, so this keeps it in step with the code."""

import pytest

from breakages import BREAKAGES, ROOT


@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda breakage: breakage.name)
def test_each_breakage_names_one_place_in_the_code_and_one_test_file(breakage):
    source = (ROOT / breakage.file).read_text()
    assert source.count(breakage.sound) == 1
    compile(source.replace(breakage.sound, breakage.broken), breakage.file, "exec")
    assert len(list((ROOT / "tests").rglob(breakage.tests.split()[0]))) == 1
