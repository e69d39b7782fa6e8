"""The page of `serve`, in headless Chromium."""

import csv
import io
import json
import urllib.error
import urllib.request
from contextlib import contextmanager

import pydicom
import pytest
from PIL import Image

from dopafed.web.classifying import classifying_app
from dopafed_common.data.examples import Series
from dopafed_common.hosting import hosting
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.models.description import Domain
from dopafed_common.models.segmentation_spec import SegmentationSpec
from dopafed_common.reports.folder import read_result
from finished import random_classifier, write_finished
from hand_made import CNN
from programs import free_address
from scans import phantom, write_series


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    result = read_result(write_finished(tmp_path_factory.mktemp("run")))

    @contextmanager
    def serve(page, model):
        with hosting(classifying_app(model, result, "", 10**7), free_address()) as url:
            page.goto(url)
            yield url

    return serve


@pytest.fixture
def exam(tmp_path):
    """Two series whose files have the same names, as on a disc."""
    tags = {"FrameOfReferenceUID": "1.2.7", "SliceThickness": 2.5}
    head = write_series(tmp_path / "a", phantom(0, (6, 20, 24)), **tags, SeriesDescription='Head <b id="planted">')
    return head, write_series(tmp_path / "b", phantom(1, (4, 200, 24)), SeriesDescription="Neck")


def upload(page, files):
    page.set_input_files("input[type=file]", files)
    follow(page, "form[enctype] button")


def follow(page, selector):
    with page.expect_navigation():
        page.click(selector)


def download(page, words):
    with page.expect_download() as saving:
        page.click(f"text={words}")
    return saving.value.path().read_bytes()


def post(url, paths):
    start = b'--cut\r\nContent-Disposition: form-data; name="f"; filename="%s"\r\n\r\n'
    body = b"".join(start % path.name.encode() + path.read_bytes() + b"\r\n" for path in paths) + b"--cut--\r\n"
    request = urllib.request.Request(url, body, {"Content-Type": "multipart/form-data; boundary=cut"})
    try:
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    except urllib.error.HTTPError as error:
        return json.load(error)


def test_the_page_explains_a_threshold_keeps_its_answer_and_refuses_a_blank(page, serving, few_cells, tmp_path):
    model = random_classifier(CNN.model_copy(update={"thresholds": [0.994, None]}), ["covid", "übrige"])
    model.network.linear.bias.data[0] += 1.5
    image = tmp_path / "00099"
    image.write_bytes(next((few_cells / "images").iterdir()).read_bytes())
    (covid, _), black = model.predict([image])[0], tmp_path / "black.png"
    Image.new("L", (9, 9)).save(black)
    assert 0.5 < covid < 0.99
    with serving(page, model) as url:
        upload(page, image)
        for _ in range(2):
            page.reload()
            assert page.inner_text("#label") == "übrige"
        assert f"{covid:.1%}, which is below its threshold of 99.4%" in page.inner_text("#probabilities")
        assert "need not be the class with the highest score" in page.inner_text("#decision")
        content = download(page, "Save as CSV")
        (row,) = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
        assert content.startswith(b"\xef\xbb\xbf")
        assert (row["file"], row["label"], float(row["covid"])) == ('="00099"', "übrige", pytest.approx(covid))
        assert post(f"{url}predict", [image])["thresholds"] == {"covid": 0.994, "übrige": None}
        address = page.url
        follow(page, "text=Forget this upload")
        page.goto(address)
        assert "no longer kept" in page.inner_text(".error")

        upload(page, black)
        assert page.inner_text("#warning") == "No answer. The image is blank."
        assert not page.locator("#label, #probabilities").count()
        answer = post(f"{url}predict", [black])
        assert (answer.keys(), answer["label"]) == ({"label", "warning"}, None)
        assert answer["warning"].startswith("The image is blank.")


def test_the_page_segments_a_chosen_series_and_names_each_slice_by_its_instance(page, serving, exam, tiny_backbone):
    sizes = {"features": 24, "grid": 2, "points": 64, "colour": 0.1, "bias": 0.2, "image_size": 16}
    pin = find_backbone(str(tiny_backbone)).pin
    model = random_classifier(
        SegmentationSpec(task="segmentation", per="volume", backbone=pin, structures=["lump"], **sizes), ["lump"]
    )
    model.domain, (head, neck) = Domain(field_of_view=[10, 40]), exam
    with serving(page, model) as url:
        assert (page.inner_text("h1"), "PNG" in page.inner_text("main")) == ("Segment a volume", False)
        upload(page, head + neck)
        assert "has 2 series" in page.inner_text(".error")
        follow(page, "#series >> text=Neck")
        assert "The field of view is 160 mm" in page.inner_text("#warning")
        assert not page.locator("text=Save the mask").count()

        follow(page, "#series >> text=Head")
        from_the_top = [f"Instance {pydicom.dcmread(path).InstanceNumber}" for path in reversed(head)]
        assert page.locator("option").all_inner_texts() == from_the_top
        page.select_option("select", index=0)
        follow(page, "button:text('Show')")
        images = {page.get_attribute("img", "src")}
        for name in from_the_top[1:3]:
            follow(page, "text=Next")
            assert page.inner_text("figcaption").startswith(f"{name}, ")
            images.add(page.get_attribute("img", "src"))
        assert len(images) == 3
        assert pydicom.dcmread(io.BytesIO(download(page, "Save the mask"))).Modality == "SEG"
        page.set_viewport_size({"width": 390, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        assert post(f"{url}predict", head + neck)["series"][1] == "CT Neck"
        assert post(f"{url}predict?series=1", head + neck)["left_out"] == {"other series": 4}
        assert "no series 3" in post(f"{url}predict?series=3", head + neck)["error"]
        assert "whole numbers" in post(f"{url}predict?series=x", head)["error"]


def test_the_page_of_a_number_steps_through_slices_and_offers_a_series_of_another_name(page, serving, exam):
    settings = {"task_name": "regression", "range": [0, 9], "per": "volume", "series": Series(description="lung")}
    with serving(page, random_classifier(CNN.model_copy(update=settings), ["age"])):
        assert page.inner_text("h1") == "Measure a volume"
        upload(page, exam[0])
        assert "not among the series that the study names" in page.inner_text("#series")
        follow(page, "#series a")
        assert page.locator("option").count() == 6
        shown = page.inner_text("option:checked")
        assert f"What mattered most: {shown}" in page.inner_text("main")
