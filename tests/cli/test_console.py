"""The officer's console, in headless Chromium and over plain HTTP."""

import ast
import http.client
import io
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

import dopafed_client
from dopafed_client.consent.page_wording import for_a_page
from dopafed_client.console import sessions
from dopafed_client.console.serving import console
from dopafed_client.console.sessions import Users
from dopafed_common.errors import UserError
from dopafed_common.reports.folder import read_study
from finished import write_finished
from lone_node import LoneNode, write_patients
from page_layout import lost_text
from programs import eventually, free_address

OFFICER, PASSWORD = "The Officer", "a long pass phrase"
NEW_PASSWORD = "otter lantern quietly folds"
PLANTED = '<img id="planted" src=x onerror=alert(1)></p><script>alert(1)</script>'
PROXY = "console.example.org"
SHELL_ADVICE = re.compile(r"`|dopafed node [a-z]+ --|[:`] ?dopafed node|\s--[a-z]")


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = LoneNode(tmp_path / "home")
    node.add(write_patients(tmp_path / "scans", "Mrn-417", "Mrn-526", "Mrn-635"))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{PASSWORD}\r\n"))
    with monkeypatch.context() as patch:
        # A hash states its own cost, so this officer's logins are quick. Any other password gets the real cost.
        patch.setattr(sessions, "Argon2id", lambda **settings: Argon2id(**settings | {"memory_cost": 64}))
        node.command("console", "--add-user", OFFICER)
    return node


@pytest.fixture
def url(node):
    with console(node.home, int(free_address().rpartition(":")[2]), f"https://{PROXY}/") as local:
        yield local


@pytest.fixture
def pauses(monkeypatch):
    """Record the pauses after wrong passwords, in place of waiting for them."""
    pauses = []
    monkeypatch.setattr(sessions, "time", SimpleNamespace(time=time.time, sleep=pauses.append))
    return pauses


def kinds(node):
    return [entry["kind"] for entry in node.statement()["entries"] if entry["kind"] != "rule"]


def tab_to(page, words):
    """Presses Tab until the focus is on the control with that label or text."""
    for _ in range(60):
        page.keyboard.press("Tab")
        name = "e => e == document.body ? '' : (e.labels?.[0] ?? e).innerText"
        if words in page.evaluate(f"({name})(document.activeElement)"):
            return
    raise AssertionError(f"the keyboard does not reach {words!r}")


def press(page, words):
    tab_to(page, words)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    page.locator("h1:not(:text('Still working'))").wait_for(timeout=120_000)
    assert not page.locator("script, #planted").count()
    return page.inner_text("main")


def fill(page, words, text):
    tab_to(page, words)
    page.keyboard.type(text)


def log_in(page, url, password=PASSWORD):
    page.goto(url)
    page.wait_for_function("document.activeElement.name == 'name'")
    page.keyboard.type(OFFICER.lower())
    fill(page, "Password", password)
    return press(page, "Log in")


def downloaded(page, link):
    with page.expect_download() as download:
        page.locator(link).press("Enter")
    return download.value.path().read_text()


def test_an_officer_does_it_all_by_keyboard_and_a_studys_words_stay_text(page, node, url, tmp_path):
    words = dict.fromkeys(("about__purpose", "about__institution", "about__contact"), PLANTED)
    node.propose(name="unwanted")
    wanted = node.propose(name="wanted", classes=["x", "y", PLANTED], **words)
    assert PLANTED in log_in(page, url)
    assert not node.home.is_read(wanted.digest)

    press(page, "unwanted")
    assert "Declined unwanted" in press(page, "Decline the study")
    press(page, "Requests")
    said = press(page, f"wanted ({wanted.digest[:12]})")
    assert said.count(PLANTED) == 4
    assert "This hospital has no card for" in said
    fill(page, "I have read", " ")
    fill(page, "A note", PLANTED)
    assert "The study selects 3 examples" in press(page, "Approve the study")
    assert "Approved wanted on scans" in press(page, "Confirm the approval")
    assert re.search(r"Most spent of a budget\s+[1-9]\d\.\d%", press(page, "Budgets"))

    node.release()
    press(page, "Patients")
    tab_to(page, "Look up")
    fill(page, "Patient ids", "mrn-417\nMrn-999")
    fill(page, "I have checked", " ")
    assert "Nobody is excluded yet" in press(page, "Exclude")
    said = press(page, "Exclude them all")
    assert "NO patient of this node (1):\n  'Mrn-999'" in said
    assert "Excluded 1 patient." in said
    press(page, "Patients")
    fill(page, "Patient ids", "Mrn-417")
    assert "could be in 1 release," in press(page, "Look up")
    assert "417" not in page.url

    press(page, "Requests")
    press(page, f"wanted ({wanted.digest[:12]})")
    fill(page, "Release nothing more", " ")
    assert "cannot be recalled" in press(page, "Withdraw from")
    assert press(page, "Ledger").count(f"{OFFICER} (console)") == 4
    assert kinds(node) == ["dataset", "version", "decline", "approval", "release", "exclusion", "closing"]
    assert json.loads(downloaded(page, "a[href='/ledger.json']"))["seal"]["hospital"] == "a"
    assert PLANTED in press(page, "the whole ledger")

    (run := tmp_path / "run").mkdir()
    node.home.keep_proposal(finished := read_study(write_finished(run)))
    node.home.run_folder(finished).parent.mkdir()
    run.rename(node.home.run_folder(finished))
    page.go_back()
    press(page, "Results")
    assert finished.digest in press(page, "The report of")
    page.go_back()
    assert "Log in" in press(page, "Log out")
    page.goto(f"{url}ledger.html")
    assert page.url == f"{url}login"


def open_study(page, url, study):
    page.goto(f"{url}studies/{study.digest}")
    return page.inner_text("main")


def test_a_mistyped_id_excludes_nobody_until_it_is_corrected(page, node, url):
    log_in(page, url)
    press(page, "Patients")
    typed = "1. Mrn-417\nMrn-526 Mrn-635\n" + PLANTED.replace(";", "")
    page.fill("#exclude textarea", typed)
    page.fill("#exclude [name=note]", "Letter of 3 May")
    page.check("#exclude [type=checkbox]")
    said = press(page, "Exclude")
    assert "Did you mean 'Mrn-526', 'Mrn-635'?" in said
    assert "match a patient (1): 'Mrn-417'" in said
    assert lost_text(page) == {}
    assert "An exclusion of yours does not hold yet" in press(page, "Budgets")
    press(page, "It needs your answer")
    assert "Nobody was excluded" in press(page, "Correct the ids")
    assert kinds(node) == ["dataset", "version"]
    assert (page.input_value("textarea"), page.input_value("[name=note]")) == (typed, "Letter of 3 May")
    page.fill("textarea", "1. Mrn-417\nMrn-526")
    assert "Excluded 2 patients." in press(page, "Exclude")


def test_a_refused_form_keeps_what_was_typed_even_over_a_new_login(page, node, url):
    log_in(page, url)
    open_study(page, url, node.propose())
    page.click("summary")
    typed = {"aliases": "\n</textarea>x", "note": '"For Mrn-417'}
    for name, text in typed.items():
        page.fill(f"#approve [name={name}]", text)
    page.check("#approve [type=checkbox]")
    assert "must hold no patient id" in press(page, "Approve the study")
    assert {name: page.input_value(f"[name={name}]") for name in typed} == typed

    page.fill("[name=note]", "Minute 4")
    page.context.clear_cookies()
    assert "nothing was done" in press(page, "Approve the study")
    page.fill("[name=name]", OFFICER)
    page.fill("[name=password]", PASSWORD)
    assert "send it again" in press(page, "Log in")
    assert {name: page.input_value(f"[name={name}]") for name in typed} == typed | {"note": "Minute 4"}
    assert "An alias should be NAME=CLASS" in press(page, "Approve the study")
    assert kinds(node) == ["dataset", "version"]


def test_a_decided_studys_page_has_its_decision_charge_and_report(page, node, url, tmp_path):
    study = node.propose()
    node.command("approve", study.digest)
    node.command("withdraw", study.digest, "--by", "The deputy", "--note", "Ethics vote is missing")
    assert "withdrawn before its first round" in log_in(page, url)
    said = open_study(page, url, study)
    assert "waiting" not in said.lower()
    assert re.search(r"\d\d:\d\d\S*\s+Withdrew from study .*\s+The deputy .*\s+Ethics vote is missing", said)
    assert "Charged: nothing" in said
    assert "No report" in said
    node.command("approve", study.digest)
    (folder := node.home.run_folder(study)).mkdir(parents=True)
    (folder / "result.json").touch()
    assert re.search(r"Charged: .*\d% of the budget of 3 patients", open_study(page, url, study))
    assert page.get_attribute("text=the study's report", "href") == f"/results/{study.digest}"


def test_no_page_gives_shell_advice_or_loses_text(page, node, url, tmp_path):
    purpose = "We run `dopafed simulate` with --epsilon 3"
    approved = node.propose(name="approved")
    node.command("approve", approved.digest, "--note", "x" * 200)
    waiting = node.propose(about__purpose=purpose, about__institution="I" * 100)
    node.command("ledger", "--restored")
    (tmp_path / "scans").rename(tmp_path / "unmounted")
    log_in(page, url)
    studies = [f"studies/{study.digest}" for study in (approved, waiting)]
    for path in ("", "budgets", "patients", "ledger", "ledger.html", "results", "outcomes", "results/x", *studies):
        page.goto(url + path)
        text = page.inner_text("main")
        assert not SHELL_ADVICE.findall(text.replace(purpose, "")), path
        assert lost_text(page) == {}, path
    assert purpose in text


def test_every_message_of_a_node_can_be_worded_without_a_shell():
    messages = []
    for path in Path(dopafed_client.__file__).parent.rglob("*.py"):
        for part in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(part, ast.JoinedStr) and path.stem != "page_wording":
                messages.append(
                    "".join(piece.value if isinstance(piece, ast.Constant) else "scans" for piece in part.values)
                )
    with_advice = [message for message in messages if re.search(r"[`:] ?dopafed node| --[a-z]{2}", message)]
    assert len(with_advice) > 20
    assert not [words for words in map(for_a_page, with_advice) if SHELL_ADVICE.search(words)]
    assert (
        for_a_page("It is lost. Read it with: dopafed node update Scans --anew The exclusion holds.")
        == "It is lost. Read it, with the help of hospital IT. The exclusion holds."
    )


@contextmanager
def other_site(content):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(content.encode())

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_form_on_another_port_decides_nothing_even_with_the_token(page, node, url):
    log_in(page, url)
    fields = {"token": page.get_attribute("[name=token]", "value"), "patients": "Mrn-417"}
    inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in fields.items())
    with other_site(f'<form method="post" action="{url}do/exclude">{inputs}<button>Win</button></form>') as other:
        page.goto(other)
        assert "came from another site" in press(page, "Win")
    assert kinds(node) == ["dataset", "version"]


def test_a_page_on_another_port_cannot_mark_a_review_as_read(page, node, url):
    digest = node.propose().digest
    log_in(page, url)
    with other_site(f'<a href="{url}studies/{digest}">Win</a>') as other:
        page.goto(other)
        press(page, "Win")
    assert page.url == url
    assert not node.home.is_read(digest)


def test_an_officer_changes_their_password_by_keyboard_without_a_proxy(page, node):
    with console(node.home, int(free_address().rpartition(":")[2])) as url:
        log_in(page, url)
        press(page, "Password")
        for words, text in (("Current", PASSWORD), ("New password", NEW_PASSWORD), ("Repeat", NEW_PASSWORD)):
            fill(page, words, text)
        assert "has been changed" in press(page, "Change the password")
        press(page, "Log out")
        assert not page.context.cookies()
        assert "Log out" in log_in(page, url, NEW_PASSWORD)


class Client:
    def __init__(self, url, **headers):
        self._address = url.removeprefix("http://").strip("/")
        self.headers = {"Origin": url.rstrip("/"), "Content-Type": "application/x-www-form-urlencoded"} | headers

    def ask(self, path, **fields):
        connection = http.client.HTTPConnection(self._address, timeout=100)
        connection.request("POST" if fields else "GET", path, urlencode(fields) if fields else None, self.headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def log_in(self, password=PASSWORD, name=OFFICER):
        return self._keep_cookie(self.ask("/login", name=name, password=password))

    def token(self):
        return re.search('name="token" value="(.*?)"', self.ask("/password").text)[1]

    def change_password(self, current, new, **fields):
        fields = {"token": self.token(), "current": current, "new": new, "repeated": new} | fields
        return self._keep_cookie(self.ask("/password", **fields))

    def form(self, path, action):
        """Return the hidden fields of a page's form."""
        text = self.ask(path).text.partition(f'id="{action}"')[2].partition("</form>")[0]
        return dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', text))

    def send(self, action, **fields):
        return self.ask(f"/do/{action}", **fields).getheader("Location")

    def outcome(self, path):
        """Return a job's page, once it has stopped working."""
        eventually(lambda: "<h1>Still working" not in self.ask(path).text)
        return self.ask(path).text

    def _keep_cookie(self, response):
        if response.getheader("Set-Cookie"):
            self.headers["Cookie"] = response.getheader("Set-Cookie").partition(";")[0]
        return response


def test_a_form_that_is_sent_twice_has_its_first_outcome_after_any_login(node, url):
    client, digest = Client(url), node.propose().digest
    client.log_in()
    form = client.form(f"/studies/{digest}", "decline")
    with ThreadPoolExecutor() as clicks:
        first, second = clicks.map(lambda _: client.send("decline", **form), range(2))
    assert "Declined study" in client.outcome(first)
    assert first == second == client.send("decline", **form)

    client.log_in()
    other = client.send("lookup", patients="Mrn-417", **client.form("/patients", "lookup"))
    assert "is in scans" in client.outcome(other)
    assert "Declined study" in client.outcome(first)
    assert client.send("decline", **form) == first
    assert kinds(node) == ["dataset", "version", "decline"]

    stranger = Client(url)
    assert stranger.ask(first).getheader("Location") == f"/login?after={first}"
    for after, landing in ((first, first), ("/absent", "/")):
        assert stranger.ask("/login", name=OFFICER, password=PASSWORD, after=after).getheader("Location") == landing
    Users(node.home).add("Another", NEW_PASSWORD)
    stranger.log_in(NEW_PASSWORD, "Another")
    assert "This outcome is not kept" in stranger.ask(other).text


def test_an_approval_shows_its_progress_and_holds_only_once_it_is_confirmed(node, url, monkeypatch):
    go_on = threading.Event()

    def wait_until(deadline, progress, fill):
        progress("Waiting", 2, 5)
        assert go_on.wait(120)

    monkeypatch.setattr("dopafed_client.boundary.pacing.wait_until", wait_until)
    monkeypatch.setattr("dopafed_client.console.decisions._PATIENCE", 0)
    client, review = Client(url), f"/studies/{node.propose().digest}"
    client.log_in()
    path = client.send("approve", **client.form(review, "approve"))
    eventually(lambda: "Waiting: 2 of 5" in client.ask(path).text)
    assert client.send("approve", **client.form(review, "approve")) == path
    client.ask(path, token=client.token(), answer="confirm")  # Nothing has been asked yet.
    excluded = client.send("exclude", patients="Mrn-417", **client.form("/patients", "exclude"))
    assert "<h1>Done" in client.outcome(excluded)
    go_on.set()
    assert "<h1>Your answer is needed" in client.outcome(path)
    client.ask(path, token=client.token(), answer="cancel")
    assert "nothing was charged" in client.outcome(path)

    form = client.form(path, "approve")
    path = client.send("approve", **form)
    assert "The study selects 2 examples" in client.outcome(path)
    client.log_in()
    assert path in client.ask("/").text
    client.ask(path, token=form["token"], answer="confirm")
    assert "<h1>Your answer is needed" in client.outcome(path)
    assert kinds(node) == ["dataset", "version", "exclusion"]
    for answer in ("confirm", "confirm", "cancel"):
        assert client.ask(path, token=client.token(), answer=answer).getheader("Location") == path
        said = client.outcome(path)
        assert "Approved study on scans" in said
        assert "has no card for" in said
    assert node.patients() == ["Mrn-526", "Mrn-635"]


def test_an_exclusion_that_has_to_wait_has_one_state_at_a_time(node, url, monkeypatch, caplog):
    monkeypatch.setattr("dopafed_client.console.decisions._PATIENCE", 0)
    caplog.set_level("INFO", "dopafed_client")
    client = Client(url)
    client.log_in()
    with node.home.approving:
        path = client.send("exclude", patients="Mrn-417", **client.form("/patients", "exclude"))
        eventually(lambda: "Waiting for an approval" in caplog.text)
        assert "<h1>Still working" in client.ask(path).text
        assert "not excluded yet" in client.ask(path).text
        assert path in client.ask("/budgets").text
    said = client.outcome(path)
    assert "<h1>Done" in said
    assert "not excluded" not in said.lower()
    assert path in client.ask("/outcomes").text


def test_nothing_is_shown_or_done_without_a_login(node, url):
    digest, client = node.propose().digest, Client(url)
    for path in (
        "/",
        f"/studies/{digest}",
        "/budgets",
        "/patients",
        "/ledger",
        "/ledger.html",
        "/ledger.json",
        "/results",
        "/outcomes",
        "/password",
    ):
        assert client.ask(path).getheader("Location") == "/login"
    assert client.ask("/do/decline", digest=digest).status == 401
    client.log_in()
    assert client.ask("/do/decline", digest=digest, token="another").status == 403
    assert kinds(node) == ["dataset", "version"]
    port = int(url.strip("/").rpartition(":")[2])
    sockets = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert [address.ip for address in sockets if address.port == port] == ["127.0.0.1"]


def test_only_its_own_names_are_served(url):
    assert Client(url, Host="other.example.org", Origin="http://other.example.org").log_in().status == 421
    assert Client(url, Origin="null").log_in().status == 403
    behind = Client(url, Host=PROXY, Origin=f"https://{PROXY}")
    assert {"HttpOnly", "SameSite=strict", "Secure"} <= set(behind.log_in().getheader("Set-Cookie").split("; "))
    assert behind.headers["Cookie"].startswith("__Host-")
    unprefixed = Client(url, Host=PROXY, Cookie=behind.headers["Cookie"].removeprefix("__Host-"))
    for response, status in ((behind.ask("/"), 200), (behind.ask("/absent"), 404), (unprefixed.ask("/"), 303)):
        assert (response.status, response.getheader("Strict-Transport-Security")) == (status, "max-age=31536000")
    assert "frame-ancestors 'none'" in behind.ask("/").getheader("Content-Security-Policy")


def test_a_login_ends_with_its_password_its_user_or_its_time(node, url, monkeypatch):
    users, client = Users(node.home), Client(url)
    for end in (
        lambda: users.add(OFFICER, PASSWORD),
        lambda: monkeypatch.setattr(sessions, "_MAX_IDLE", -1),
        lambda: users.remove(OFFICER),
    ):
        monkeypatch.undo()
        client.log_in()
        assert client.ask("/budgets").status == 200
        end()
        assert client.ask("/budgets").status == 303
    assert PASSWORD.encode() not in (node.home.folder / "console-users.json").read_bytes()


def test_wrong_passwords_lock_nobody_out_and_are_logged_by_name(url, pauses, caplog):
    assert [Client(url).log_in("a wrong guess", OFFICER.upper()).status for _ in range(7)] == [401] * 7
    assert Client(url).log_in("a wrong guess", name=f"{PASSWORD}\nforged line").status == 401
    assert Client(url).log_in().status == 303
    failures = [message for message in caplog.messages if "failed" in message]
    assert failures == [f"A login failed for '{OFFICER}'."] * 7 + ["A login failed for an unknown name."]
    assert pauses == [1] * 8


def test_no_password_is_checked_during_the_pause_after_a_wrong_one(node, monkeypatch):
    logins, was_locked = sessions.Sessions(Users(node.home)), []
    clock = SimpleNamespace(time=time.time, sleep=lambda _: was_locked.append(logins._checking.locked()))
    monkeypatch.setattr(sessions, "time", clock)
    session = logins.log_in(OFFICER, PASSWORD)
    with pytest.raises(UserError, match="is wrong"):
        logins.log_in("Nobody", PASSWORD)
    with pytest.raises(UserError, match="is wrong"):
        logins.change_password(session, "a wrong guess", NEW_PASSWORD)
    assert was_locked == [True, True]


def test_a_new_login_ends_the_users_and_the_browsers_earlier_one(node, url):
    Users(node.home).add("Another", NEW_PASSWORD)
    first, second = Client(url), Client(url)
    first.log_in()
    second.log_in()
    assert [first.ask("/budgets").status, second.ask("/budgets").status] == [303, 200]
    first.log_in(NEW_PASSWORD, "Another")
    assert [first.ask("/budgets").status, second.ask("/budgets").status] == [200, 200]
    copy = Client(url, Cookie=second.headers["Cookie"])
    second.log_in(NEW_PASSWORD, "Another")
    assert [copy.ask("/budgets").status, second.ask("/budgets").status] == [303, 200]


def test_a_change_of_password_needs_the_current_one_and_renews_the_login(url, pauses, caplog):
    client = Client(url)
    client.log_in()
    copy = Client(url, Cookie=client.headers["Cookie"])
    assert "current password is wrong" in client.change_password("a wrong guess", NEW_PASSWORD).text
    assert f"A change of password failed for '{OFFICER}'." in caplog.messages
    assert "too easy to guess" in client.change_password(PASSWORD, "password1234").text
    assert "differ" in client.change_password(PASSWORD, NEW_PASSWORD, repeated=PASSWORD).text
    assert client.change_password(PASSWORD, NEW_PASSWORD, token="another").status == 403
    assert client.change_password(PASSWORD, NEW_PASSWORD).status == 303
    assert [copy.ask("/budgets").status, client.ask("/budgets").status] == [303, 200]
    assert [Client(url).log_in(password).status for password in (PASSWORD, NEW_PASSWORD)] == [401, 303]


def test_a_change_of_password_does_not_bring_back_a_removed_user(node):
    users = Users(node.home)
    old_hash = users.hashes()[OFFICER]
    users.remove(OFFICER)
    with pytest.raises(UserError, match="in the meantime"):
        users.change_password(OFFICER, old_hash, NEW_PASSWORD)
    assert not users.hashes()


def test_a_password_must_be_hard_to_guess_and_may_be_long_and_of_any_letters(node):
    users, name = Users(node.home), "Wrzesniewska Okonkwo"
    for password in ("password1234", "P@ssw0rd1234!", "qwertyuiopas", "Summer2026!!", "x" * 200, f"{name}1"):
        with pytest.raises(UserError, match="too easy to guess"):
            users.add(name, password)
    for password in ("黄昏の港で猫が静かに本を読む", NEW_PASSWORD * 9):
        users.add(name, password)
        assert users.verified(name, password)
        assert not users.verified(name, password[:-1])


def test_a_weak_password_of_an_earlier_release_opens_only_the_page_that_changes_it(node, url):
    hashed = Argon2id(salt=bytes(16), length=32, iterations=1, lanes=1, memory_cost=8).derive_phc_encoded(
        b"password1234"
    )
    (node.home.folder / "console-users.json").write_text(json.dumps({"format": 1, "hashes": {OFFICER: hashed}}))
    client, digest = Client(url), node.propose().digest
    assert client.log_in("password1234").status == 303
    assert client.ask("/ledger.json").getheader("Location") == "/password"
    assert client.ask("/do/decline", digest=digest, token=client.token()).getheader("Location") == "/password"
    assert kinds(node) == ["dataset", "version"]
    assert "Change it before you go on" in client.ask("/password").text
    client.change_password("password1234", NEW_PASSWORD)
    assert client.ask("/ledger.json").status == 200


def test_a_console_that_could_not_be_used_safely_does_not_start(node):
    assert "https://HOST" in node.command("console", "--url", f"http://{PROXY}", status=2).err
    with pytest.raises(UserError, match="at least 12"):
        Users(node.home).add("Another", "short")
    node.command("console", "--remove-user", OFFICER)
    assert "Nobody could log in" in node.command("console", status=2).err
