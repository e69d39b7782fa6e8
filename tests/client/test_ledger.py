import hashlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dopafed_client.boundary.entries import Closing, Dataset, Release, read_entry
from dopafed_client.boundary.ledger import Ledger
from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refused
from hand_made import approval_of, make_hospitals, make_study, new_ledger, roster_of


def release_of(study, number=1):
    return Release(digest=study.digest, stage="training", round=number, hospitals=3, sha256="0" * 64)


def epsilon_left(ledger):
    (balance,) = ledger.caps().balances(ledger.caps().newcomer("data"))
    return balance.left[0]


def sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.sqlite"


@pytest.mark.parametrize(("epsilon_cap", "delta_cap"), [(0.3, 1e-3), (100.0, 3e-5)], ids=["epsilon", "delta"])
def test_the_cap_takes_exactly_what_fits(path, epsilon_cap, delta_cap):
    ledger = new_ledger(path, epsilon_cap, delta_cap)
    for _ in range(3):
        ledger.record(approval_of(make_study()[0], 0.1))
    fourth, _ = make_study()
    with pytest.raises(UserError, match="has only"):
        Ledger(path).record(approval_of(fourth, 0.001))
    with pytest.raises(Refused, match="not approved"):
        ledger.record(release_of(fourth))


@pytest.mark.parametrize(("released", "left"), [(False, 5), (True, 2)])
def test_a_budget_comes_back_only_if_nothing_was_released(path, released, left):
    ledger, (study, _) = new_ledger(path, 5.0), make_study()
    ledger.record(approval_of(study, 3.0))
    assert epsilon_left(ledger) == 2
    if released:
        ledger.record(release_of(study))
    ledger.record(Closing(digest=study.digest, reason="withdrawn"))
    assert epsilon_left(Ledger(path)) == left
    with pytest.raises(Refused, match="closed"):
        ledger.record(release_of(study, 2))


def test_approving_again_does_not_reopen_spent_rounds(path):
    ledger, (study, _) = new_ledger(path), make_study()
    for entry in (approval_of(study), release_of(study), Closing(digest=study.digest, reason="withdrawn")):
        ledger.record(entry)
    with pytest.raises(UserError, match="already withdrawn"):
        ledger.record(approval_of(study))


@pytest.mark.parametrize(("name", "data"), [("data", "/other"), ("other", "/data")])
def test_a_cap_cannot_be_set_again(path, name, data):
    with pytest.raises(UserError, match="already has"):
        new_ledger(path).record(
            Dataset(name=name, path=data, epsilon_cap=9.0, delta_cap=0.1, unit="image", colluders=0)
        )


def test_of_several_writers_only_one_gets_a_round(path):
    study, _ = make_study(rounds=30)
    new_ledger(path).record(approval_of(study))

    def rounds_won(_):
        ledger, won = Ledger(path), []
        for number in range(1, 31):
            try:
                ledger.record(release_of(study, number))
            except Refused:
                continue
            won.append(number)
        return won

    with ThreadPoolExecutor(4) as pool:
        assert sorted(number for won in pool.map(rounds_won, range(4)) for number in won) == list(range(1, 31))


def test_every_connection_that_records_syncs_its_commits(path):
    ledger, (study, _) = new_ledger(path), make_study()
    for step in (lambda: ledger.record(approval_of(study)), ledger.require_writable):
        step()
        names = "synchronous", "fullfsync", "journal_mode"
        settings = [ledger._chain._database.execute(f"PRAGMA {name}").fetchone()[0] for name in names]
        assert settings == [3, 1, "persist"]  # 3 is EXTRA.
        assert not ledger._chain._database.in_transaction


def test_a_release_is_in_the_file_when_it_is_returned_and_not_returned_otherwise(tmp_path):
    study, identities = make_study()
    hospitals = make_hospitals(tmp_path, study, identities)
    (path,) = tmp_path.glob("*-h0.sqlite")
    reply = hospitals[0].answer(roster_of(hospitals), 1, stage="statistics")
    assert read_entry(sql(path, "SELECT body FROM entries")[-1][0]).sha256 == hashlib.sha256(reply).hexdigest()

    sql(path, "CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    with pytest.raises(UserError, match="disk is full"):
        hospitals[0].answer(roster_of(hospitals), 2, stage="statistics")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE entries SET body = replace(body, '\"epsilon\":3.0', '\"epsilon\":0.3') WHERE number = 2",
        "UPDATE entries SET time = '2000' WHERE number = 3",
        "DELETE FROM entries WHERE number = 3",
        "UPDATE entries SET number = 9 WHERE number = 3",
    ],
)
def test_an_altered_ledger_is_refused(path, statement):
    ledger, (study, _) = new_ledger(path), make_study()
    for entry in (approval_of(study, 3.0), release_of(study, 1), release_of(study, 2)):
        ledger.record(entry)
    sql(path, statement)
    with pytest.raises(UserError, match="altered"):
        Ledger(path).record(release_of(study, 3))


def test_a_running_node_notices_that_its_last_entry_is_gone(path):
    ledger, (study, _) = new_ledger(path), make_study()
    ledger.record(approval_of(study))
    ledger.record(release_of(study))
    sql(path, "DELETE FROM entries WHERE number = 3")
    with pytest.raises(UserError, match="altered"):
        ledger.record(release_of(study))


def test_a_missing_damaged_or_newer_ledger_is_never_replaced(path):
    with pytest.raises(UserError, match="missing"):
        Ledger(path)
    new_ledger(path).close()
    sql(path, "PRAGMA user_version = 4")
    with pytest.raises(UserError, match="format 4"):
        Ledger(path)
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(UserError, match="cannot be used"):
        Ledger(path)
