"""The pages, in headless Chromium."""

import http.client
import json
import re
import signal
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from playwright.sync_api import Error

from dicoms import write_dicom
from dopafed import UserError, load_model
from dopafed.simulation.demo import CLASSES, write_cells
from dopafed.web.classifying import classifying_app
from dopafed.web.live import live_page
from dopafed_client.consent.approval import approve, change_policy
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.recovery import mark_restored
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.hosting import bare_app, hosting
from dopafed_common.reports.folder import REPORT, STUDY, read_result
from dopafed_common.storage import write_whole
from dopafed_server.enrolment.home import ServerHome
from finished import NAMES, write_finished
from local_site import faulty
from programs import dopafed, eventually, free_address, running

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_finished(tmp_path_factory.mktemp("run"))


def rows(page, selector):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(f"{selector} tr").all()]


def test_the_report_shows_the_result_and_names_stay_text(page, run):
    page.goto((run / REPORT).as_uri())
    result, text = read_result(run), page.inner_text("main")
    expected = [[name, *map(str, row)] for name, row in zip(NAMES, result.test.confusion, strict=True)]
    assert rows(page, ".matrix") == [["True ↓ Answer →", *NAMES], *expected]
    observers = result.privacy.observers
    unknown = "The server has no record of the answers in training 5"
    stated = [observers.colluders_and_server, observers.server, observers.broken_masks]
    assert [float(row[1]) for row in rows(page, "#observers")[1:]] == stated
    assert [row[2] for row in rows(page, "#attendance")[1:]] == [
        *[f"statistics 1 to 10; training 1 to 4, 6 to 10. {unknown}"] * 3,
        f"statistics 1 to 10; training 1 to 4. {unknown}",
    ]
    assert [row[2] for row in rows(page, "#releases")] == ["training", *["9 or 10"] * 3, "4 or 5"]
    low, high = result.test.recall_interval[NAMES[2]]
    for words in (
        "Not a medical device",
        "does not cover",
        "Lost: training 5",
        f"{result.test.kappa:.3f}",
        f"{low:.1%} to {high:.1%}",
    ):
        assert words in text
    assert page.locator("[aria-label^=ROC] polyline").count() == 4
    lines = page.locator("[aria-label^=ε] polyline").all()
    ends = np.array([260 - float(line.get_attribute("points").rpartition(",")[2]) for line in lines])
    assert ends / ends[0] == pytest.approx(np.array(stated) / stated[0], rel=0.01)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_command_serves_a_page_that_classifies_an_upload(page, run, tmp_path):
    scan = write_dicom(tmp_path / '<img id="planted">', np.arange(64, dtype=np.uint16).reshape(8, 8))
    (tmp_path / "note").write_text("no picture")
    (tmp_path / "empty").touch()
    with running("serve", run, "--listen", address := free_address(), log=tmp_path / "log") as process:
        eventually(lambda: "Serving" in (tmp_path / "log").read_text())
        page.goto(f"http://{address}/")
        page.click("text=Its report")
        assert page.locator(".matrix").count() == 1
        page.go_back()
        for file, shown in (
            (tmp_path / "empty", ".error:has-text('That file is empty')"),
            (tmp_path / "note", ".error:has-text('note is not a PNG')"),
            (scan, "#label"),
        ):
            page.set_input_files("input", file)
            page.click("button")
            page.wait_for_selector(shown)
            assert "dataset" not in page.inner_text("main")
        (probabilities,) = load_model(run).predict([scan])
        assert page.inner_text("#label") == NAMES[probabilities.argmax()]
        assert rows(page, "#probabilities") == [[n, "", f"{c:.1%}"] for n, c in zip(NAMES, probabilities, strict=True)]
        assert "Not a medical device" in page.inner_text("main")
        assert "The model says" in page.inner_text("h2")
        page.click("text=Its report")
        with page.expect_request(lambda request: request.is_navigation_request()) as back:
            page.go_back()
        assert (back.value.method, page.inner_text("h1")) == ("GET", "Classify an image")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert "Traceback" not in (tmp_path / "log").read_text()


def call(address, body, method="POST", path="/predict", **headers):
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def test_the_json_route_answers_limits_uploads_and_knows_its_own_name(run, cells):
    model, path = load_model(run), next((cells / "images").iterdir())
    image, form = path.read_bytes(), {"content_type": "multipart/form-data; boundary=cut"}
    in_form = b'--cut\r\nContent-Disposition: form-data; name="x"; filename="a"\r\n\r\n' + image + b"\r\n--cut--\r\n"
    with hosting(classifying_app(model, read_result(run), "", len(image)), address := free_address()):
        status, answer = call(address, image)
        assert (status, list(answer["probabilities"])) == (200, NAMES)
        assert list(answer["probabilities"].values()) == pytest.approx(model.predict([path])[0])
        assert "not a medical device" in answer["warning"]
        assert call(address, in_form, **form) == (200, answer)
        assert call(address, image + b"x")[0] == 413
        assert call(address, iter([image] * 5))[0] == 413
        assert call(address, None, content_length=str(10**12))[0] == 413
        assert [call(address, b"")[0], call(address, b"x", **form)[0], call(address, image[:90])[0]] == [400, 400, 422]
        assert call(address, image, host="rebound.test")[0] == 421
        assert call(address, None, "GET", "/docs")[0] == 404
        with pytest.raises(UserError, match="Cannot listen"), hosting(bare_app(), address):
            pass


def test_the_live_page_follows_a_study_and_every_report_shows_only_public_images(page, site, cells, tmp_path):
    reached, go_on = threading.Event(), threading.Event()

    def hold(stage, number, reply):
        if (stage, number) == ("training", 2):
            reached.set()
            go_on.wait(120)
        return reply

    site.enrol("abc", cells)
    pool = write_cells(tmp_path / "public", 12, 1, seed=5) / "images"
    settings = {
        "training__rounds": 3,
        "training__sampling_rate": 1.0,
        "distillation__share": 0.5,
        "evaluation__share": 0.1,
    }
    job = site.job(data__public=str(pool), data__test=str(cells), distillation__epochs=1, **settings)
    site.approve(job.study)
    for name in "abc":
        site.connect(name, faulty(hold))
    with live_page(job.folder, site.server, address := free_address()) as url:
        page.goto(url)
        assert "No study has been proposed" in page.inner_text("h1")
        write_whole(job.folder / STUDY, job.study.document)
        (server := threading.Thread(target=site.run, args=[job])).start()
        try:
            assert reached.wait(120)
            page.goto(url)
            assert rows(page, "#attendance")[1][2] == "statistics 1 to 3; training 1"
            assert "Lost:" not in page.inner_text("main")
            assert call(address, b"", path="/")[0] == 405
        finally:
            go_on.set()
            server.join()
    # The study is over and its page is down, but the browser that watched has had the scores.
    assert not page.locator("script, #gone").count()
    assert (page.locator(".matrix").count(), page.locator("img").count()) == (4, 6)
    # The server has never seen a hospital's image, so a hospital's page shows none if only its own row differs.
    at_hospital = site.nodes["a"].run_folder(job.study)
    own = (at_hospital / REPORT).read_text()
    others = own.replace(". This is from its own ledger", "").replace("its own ledger</td>", "the server</td>")
    assert own != others == (job.folder / REPORT).read_text()
    dopafed("report", at_hospital, "--out", tmp_path / "again.html")
    assert (tmp_path / "again.html").read_text() == own
    assert "There is no ROC curve for" in page.inner_text(".missing")
    student = classifying_app(load_model(job.folder, student=True), read_result(job.folder), "", 10**6)
    with hosting(student, free_address()) as url:
        page.goto(url)
        page.set_input_files("input", next(pool.iterdir()))
        page.click("button")
        assert "The student says" in page.inner_text("h2")


def test_the_live_page_outlasts_its_server_under_its_own_content_policy(browser, tmp_path):
    server, address = ServerHome.create(tmp_path, free_address(), None), free_address()
    with browser.new_page() as page:
        with live_page(None, server, address) as url:
            page.goto(url)
        page.locator("#gone").wait_for(state="visible")
        with live_page(None, server, address):
            page.locator("#gone").wait_for(state="hidden")


def test_the_live_page_names_who_is_awaited_and_the_lost_round(page, few_cells, tmp_path):
    server, address = ServerHome.create(tmp_path, free_address(), None), free_address()
    study = f'classes = {list(CLASSES)}\nhospitals = ["a", "b", "c"]\nmodel = {{ name = "cnn", image_size = 8 }}\n'
    (tmp_path / "study.toml").write_text(study + "training = { rounds = 100000, sampling_rate = 1.0 }")

    def shows(selector, pattern):
        def look():
            time.sleep(0.3)
            with suppress(Error):
                page.goto(f"http://{address}/")
                return re.search(pattern, " ".join(page.locator(selector).all_inner_texts()))

        return eventually(look, seconds=180)

    with ExitStack() as stack:
        command = "server", "run", tmp_path / "study.toml", "--home", tmp_path, "--page-listen", address
        stack.enter_context(running(*command, log=tmp_path / "log"))
        shows("main", "waiting for a, b, c to join")
        nodes, processes = [join(tmp_path / name, server.invite(name, tmp_path)) for name in "abc"], []
        for name, node in zip("abc", nodes, strict=True):
            add_dataset(node, "data", read_listing(few_cells), epsilon_cap=3.0, delta_cap=1e-5, unit=None, colluders=1)
            command = "node", "run", "--home", tmp_path / name
            processes.append(stack.enter_context(running(*command, log=tmp_path / f"{name}.log")))
        shows("#status", r"\bb\s+has not read the request")
        assert "Running" not in page.inner_text("main")
        for node in nodes:
            approve(node, eventually(node.proposals)[0].digest, None)
        shows("#attendance", "training 1 to")
        processes[1].send_signal(signal.SIGSTOP)
        time.sleep(1)  # The next round has been asked of it by now.
        processes[1].kill()
        shows("#status", r"\bb\s+is not connected")
        shows("main", r"Lost: training \d")


def test_the_ledgers_page_has_the_spending_and_no_patient(page, site, cells, tmp_path):
    site.enrol("abc", cells)
    node, odd = site.nodes["a"], write_cells(tmp_path / '<b id="planted">', 2, 1, seed=7)
    (odd / "labels.csv").write_text((odd / "labels.csv").read_text().replace(",synthetic-0", ",synthetic-0x"))
    add_dataset(node, "odd", read_listing(odd), epsilon_cap=5.0, delta_cap=1e-4, unit="image", colluders=1)
    node.keep_proposal(study := site.study(classes=[*site.classes, NAMES[0]], training__sampling_rate=1.0))
    approve(node, study.digest, "data")
    change_policy(node, {"min_hospitals": 3})
    mark_restored(node)
    (tmp_path / "ledger.html").write_text(dopafed("node", "ledger", "--html", "--home", node.folder.parent).stdout)
    page.goto((tmp_path / "ledger.html").as_uri())
    text, head = page.inner_text("main"), node.ledger().head()[1]
    for words in (
        "Most spent of a budget\n11.4%",
        "11.4% of the budget of 150 patients",
        study.digest,
        head,
        NAMES[0],
        str(odd),
        "Blocked since",
        "at least 3 hospitals",
    ):
        assert words in text
    assert "synthetic-0" not in page.content()
