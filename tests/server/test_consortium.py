"""One running server with several studies, and hospitals that come and go."""

import json
import re
import threading
from contextlib import closing, nullcontext, suppress

import pytest

import dopafed
from dopafed.simulation.demo import CLASSES
from dopafed_client.consent.approval import approve_at_once
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.review import review
from dopafed_client.node.app import client_app
from dopafed_client.node.connection import session
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.errors import UserError
from dopafed_common.reports.folder import MODEL
from dopafed_server.enrolment.home import ServerHome
from local_site import participant_of
from programs import eventually, free_address, in_process, running


def study_file(folder, name, rounds=3, hospitals="abcd", more=""):
    (path := folder / f"{name}.toml").write_text(
        f'name = "{name}"\nclasses = {list(CLASSES)}\nhospitals = {list(hospitals)}\nprivacy.epsilon = 1.0\n'
        f'model = {{ name = "cnn", image_size = 8 }}\ntraining = {{ rounds = {rounds}, sampling_rate = 1.0 }}\n{more}'
    )
    return path


class Hospital:
    """A node on a thread. It answers nothing while `awake` is clear, and dials only while `online` is set."""

    def __init__(self, server, folder, name, cells, stop):
        self.home = join(folder / name, server.invite(name, folder), patience=200)
        add_dataset(self.home, "data", read_listing(cells), epsilon_cap=8.0, delta_cap=1e-4, unit=None, colluders=1)
        self.awake, self.online = threading.Event(), threading.Event()
        self.awake.set()
        self.online.set()
        threading.Thread(target=self._serve, args=(stop,), daemon=True).start()

    def _serve(self, stop):
        with closing(participant_of(self.home)) as participant, suppress(UserError):
            app = client_app(lambda _: self.awake.wait() and nullcontext(participant))
            while not stop.wait(0.2):
                if self.online.is_set():
                    session(self.home, app)

    def proposal(self, name):
        return next((one for one in self.home.proposals() if one.terms.name == name), None)

    def approve(self, name):
        approve_at_once(self.home, eventually(lambda: self.proposal(name)).digest, "data")

    def account(self, digest):
        with self.home.ledger() as ledger:
            return ledger.accounts()[digest]


def test_studies_are_submitted_run_withdrawn_and_finished_without_a_restart(few_cells, tmp_path):
    server, stop, home = ServerHome.create(tmp_path, free_address(), None), threading.Event(), {"home": tmp_path}
    command = "server", "run", "--home", tmp_path, "--patience", "3"

    def listed(name):
        return [one for one in dopafed.list_studies(**home)["studies"] if one["name"] == name][-1]

    early = in_process("server", "submit", study_file(tmp_path, "short"), "--home", tmp_path).out
    assert "once `dopafed server run` is running" in early
    assert "Not invited yet: a, b, c, d" in early
    try:
        with running(*command, log=tmp_path / "log"):
            hospitals = a, b, c, d = [Hospital(server, tmp_path, name, few_cells, stop) for name in "abcd"]
            for name, rounds in (("long", 100_000), ("mistaken", 3)):
                dopafed.submit_study(study_file(tmp_path, name, rounds), **home)
            with pytest.raises(UserError, match="already has the study long"):
                dopafed.submit_study(tmp_path / "long.toml", **home)
            with pytest.raises(UserError, match="Name the study to finish: short, long, mistaken"):
                dopafed.finish_study(**home)

            a.approve("mistaken")
            eventually(lambda: b.proposal("mistaken"))
            mistaken = dopafed.withdraw_study("mistaken", **home)
            eventually(
                lambda: a.account(mistaken["digest"]).closed == "cancelled" and b.home.is_withdrawn(mistaken["digest"])
            )
            assert not a.account(mistaken["digest"]).is_charged
            assert review(a.home, mistaken["digest"]).startswith("Study mistaken: withdrawn by its researcher")
            with pytest.raises(UserError, match="researcher has withdrawn"):
                a.approve("mistaken")
            assert dopafed.submit_study(tmp_path / "mistaken.toml", **home)["folder"].endswith("mistaken.2")

            for name in ("long", "short"):
                for hospital in hospitals:
                    hospital.approve(name)
            eventually(lambda: listed("short")["finished"] and not listed("short")["without_model"])
            assert json.loads((server.folder / "runs/short/result.json").read_text())["rounds"]["lost"] == 0
            eventually(lambda: re.match(r"round \d\d.* of training", listed("long")["doing"]))

            d.online.clear()
            d.awake.clear()
            eventually(
                lambda: re.search(r"d has not answered for \d+ s", str(dopafed.server_status(**home)["problems"]))
            )
            status = dopafed.server_status(**home)
            assert not status["healthy"]
            assert re.search(r"\nd +until \S+ +asked \d+ seconds ago", status.words)
            assert "c has not read the request yet" in status.words
            assert dopafed.finish_study(listed("long")["digest"][:8], **home)["rounds"]["done"] > 10
            eventually(lambda: listed("long")["without_model"] == ["d"])
        assert "d has no model yet" in in_process("server", "studies", "--home", tmp_path).out

        with running(*command, log=tmp_path / "second-log"):
            d.awake.set()
            d.online.set()
            eventually(lambda: not listed("long")["without_model"])
            assert listed("mistaken")["state"] == "under way"
    finally:
        stop.set()
    for name in ("short", "long"):
        model = (server.folder / "runs" / name / MODEL).read_bytes()
        assert all((one.home.run_folder(one.proposal(name)) / MODEL).read_bytes() == model for one in (c, d))
    assert "long: Proposing the study" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_bad_submission_is_refused_and_one_that_was_not_proposed_is_withdrawn(tmp_path):
    ServerHome.create(tmp_path, free_address(), None)
    home = "--home", tmp_path
    missing = study_file(tmp_path, "missing", more='data.test = "nowhere"')
    assert "nowhere" in in_process("server", "submit", missing, *home, status=2).err
    assert "has no study" in in_process("server", "studies", *home).out
    for out in ("one", "two"):
        in_process("server", "submit", study_file(tmp_path, "twin"), "--out", tmp_path / out, *home)
    assert "2 open studies are called twin" in in_process("server", "withdraw", "twin", *home, status=2).err
    assert "has not been proposed" in in_process("server", "finish", tmp_path / "one", *home, status=2).err
    in_process("server", "withdraw", tmp_path / "one", *home)
    in_process("server", "withdraw", "twin", *home)
    assert "withdrawn already" in in_process("server", "withdraw", "twin", *home, status=2).err
    assert "no study 'other'" in in_process("server", "withdraw", "other", *home, status=2).err
    assert dopafed.server_status(tmp_path)["healthy"]
