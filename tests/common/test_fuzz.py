"""A quick, seeded part of the fuzzing. For a long run: python tests/support/fuzzing.py 100000 SEED"""

import json

from capped import GIB, run_script


def test_each_parser_takes_damaged_input_or_refuses_it_in_words():
    reports = list(map(json.loads, run_script("fuzzing.py", 400).splitlines()))
    assert len(reports) == 6
    for report in reports:
        # Cases that were all refused would not have reached far into the parser.
        assert min(report["taken"], report["refused"]) > 0, report
        assert report["peak"] < GIB, report
