"""What a server gets from hospitals when it does not follow the protocol."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from scipy import stats

from dopafed_client.boundary.release import Agreement
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.models.model import weights_of
from dopafed_common.privacy.integers import decode
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Refused
from hand_made import head, make_hospitals, make_study, random_cohort, random_network, roster_of, summed

MODEL = head(5000)
QUERY = weights_of(random_network(MODEL))


@pytest.fixture
def consortium(tmp_path):
    study, identities = make_study(4, MODEL)
    return study, identities, make_hospitals(tmp_path, study, identities, [random_cohort(MODEL, [1, 2])] * 4)


def looks_uniform(words):
    """In each of the eight bytes."""
    columns = np.ascontiguousarray(words).view(np.uint8).reshape(-1, 8).T
    return min(stats.chisquare(np.bincount(column, minlength=256)).pvalue for column in columns) > 1e-8


def assert_rubbish(total, study):
    assert looks_uniform(total)
    assert np.abs(decode(total, study.terms.stages[1])).max() > 2**36


def assert_refused(hospital, refusal, *request):
    releases = hospital.ledger.head()
    with pytest.raises(Refused) as raised:
        hospital.answer(*request)
    assert raised.value.refusal == refusal
    assert hospital.ledger.head() == releases


def test_only_the_complete_sum_can_be_read(consortium):
    study, _, hospitals = consortium
    replies = [hospital.answer(roster_of(hospitals), 1, QUERY) for hospital in hospitals]
    assert not looks_uniform(summed(replies))
    assert np.abs(decode(summed(replies), study.terms.stages[1])).max() < 100
    for place, reply in enumerate(replies):
        assert_rubbish(reply, study)
        assert_rubbish(summed(replies) - reply, study)
        assert_rubbish(reply + replies[place - 1], study)


def test_no_mask_is_used_twice(consortium):
    study, _, hospitals = consortium
    first, second = (hospitals[0].answer(roster_of(hospitals), number, QUERY) for number in (1, 2))
    assert_rubbish(first - second, study)


@pytest.mark.parametrize("difference", ["query", "round", "roster"])
def test_hospitals_that_were_told_different_things_yield_rubbish(consortium, difference):
    study, _, hospitals = consortium
    roster = roster_of(hospitals[:3])
    told = {
        "query": (roster, 1, weights_of(random_network(MODEL, seed=1))),
        "round": (roster, 2, QUERY),
        "roster": (roster[::-1], 1, QUERY),
    }[difference]
    replies = [hospitals[0].answer(*told)] + [hospital.answer(roster, 1, QUERY) for hospital in hospitals[1:3]]
    assert_rubbish(summed(replies), study)


def test_overlapping_rosters_yield_rubbish(consortium):
    """Without the roster in each mask, these masks would cancel, and leave less noise than was planned."""
    study, _, hospitals = consortium
    keys = roster_of(hospitals)
    rosters = [keys, keys, keys[:3], [*keys[:2], keys[3]]]
    assert_rubbish(summed(h.answer(r, 1, QUERY) for h, r in zip(hospitals, rosters, strict=True)), study)


def bad_roster(kind, study, identities, roster):
    def signed(name, identity, key=None, study=study):
        return SignedKey.sign(name, identity, key or Masker().public_key, study)

    stranger = Ed25519PrivateKey.generate()
    return {
        "forged": [*roster[:3], signed("h3", stranger)],
        "key swapped": [*roster[:3], roster[3].model_copy(update={"key": Masker().public_key.hex()})],
        "signed for another study": [*roster[:3], signed("h3", identities["h3"], study=make_study()[0])],
        "invented hospital": [*roster[:3], signed("h9", stranger)],
        "two keys for another hospital": [*roster[:2], signed("h1", identities["h1"])],
        "two keys for this hospital": [*roster[:2], signed("h0", identities["h0"])],
        "one hospital twice": [*roster[:2], roster[1]],
        "another's key": [*roster[:2], signed("h2", identities["h2"], bytes.fromhex(roster[1].key))],
        "this hospital's key": [*roster[:2], signed("h2", identities["h2"], bytes.fromhex(roster[0].key))],
        "key of low order": [*roster[:2], signed("h2", identities["h2"], bytes(32))],
        "this hospital's old key": [Agreement.new(study, "h0", identities["h0"]).own_key, *roster[1:]],
        "without this hospital": roster[1:],
        "too few": roster[:2],
        "nobody": [],
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "forged",
        "key swapped",
        "signed for another study",
        "invented hospital",
        "two keys for another hospital",
        "two keys for this hospital",
        "one hospital twice",
        "another's key",
        "this hospital's key",
        "key of low order",
        "this hospital's old key",
        "without this hospital",
        "too few",
        "nobody",
    ],
)
def test_a_bad_roster_is_refused(consortium, kind):
    study, identities, hospitals = consortium
    roster = roster_of(hospitals)
    hospitals[0].answer(roster, 1, QUERY)
    assert_refused(hospitals[0], Refusal.BAD_ROSTER, bad_roster(kind, study, identities, roster), 2, QUERY)
    hospitals[0].answer(roster, 2, QUERY)


@pytest.mark.parametrize(
    ("number", "query", "stage"),
    [(5, QUERY, "training"), (4, QUERY, "training"), (11, QUERY, "training"), (6, b"", "statistics")],
    ids=["repeated", "earlier", "beyond the plan", "earlier stage"],
)
def test_only_a_later_round_of_the_plan_is_answered(consortium, number, query, stage):
    _, _, hospitals = consortium
    hospitals[0].answer(roster_of(hospitals), 5, QUERY)
    assert_refused(hospitals[0], Refusal.ROUND_NOT_OPEN, roster_of(hospitals), number, query, stage)


@pytest.mark.parametrize("patients", [[], [2]])
@pytest.mark.parametrize("kind", ["garbage", "other shape", "not finite"])
def test_a_bad_query_is_refused_with_or_without_patients(patients, kind, tmp_path):
    study, identities = make_study(model=MODEL)
    hospitals = make_hospitals(tmp_path, study, identities, [random_cohort(MODEL, patients)] * 3)
    network = random_network(head(7) if kind == "other shape" else MODEL)
    if kind == "not finite":
        network.direction[0] = float("nan")
    query = b"garbage" if kind == "garbage" else weights_of(network)
    assert_refused(hospitals[0], Refusal.MALFORMED, roster_of(hospitals), 1, query)


def test_a_study_cannot_count_one_identity_as_two_hospitals():
    study, _ = make_study()
    first, second, _ = (key.encode() for key in study.terms.hospitals.values())
    with pytest.raises(UserError, match="same identity key"):
        Study.read(study.document.replace(second, first))


@pytest.mark.parametrize(("colluders", "quorum"), [(3, 3), (1, 4)])
def test_a_study_needs_more_hospitals_than_colluders(colluders, quorum):
    with pytest.raises(UserError, match="min_hospitals"):
        make_study(3, colluders=colluders, quorum=quorum)
