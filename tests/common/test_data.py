import pytest

from dopafed_common.data.categories import classes_of, targets_of
from dopafed_common.data.listing import read_listing, read_pool
from dopafed_common.errors import UserError


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def labelled(folder, text, encoding="utf-8"):
    touch(folder, "images/1.png", "images/01.png", "a/x.png", "b/x.png")
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return read_listing(folder)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label,patient\nimages/1.png,normal,007\nimages/01.png,ödem,7\n", "utf-8"),
        ("Export;;\n\nImage ID;Diagnosis;Patient ID\n1; Normal ;007\n;;\n01;ödem;7", "utf-8-sig"),
        ("Filename,Class,PatientID\r\nimages\\1.PNG,normal,007\r\nimages\\01.png,ödem,7\r\n", "cp1252"),
        ("patient\tlabel\tfile\n007\tnormal\t1.png\n7\to\u0308dem\t01.png\n", "utf-16"),
    ],
)
def test_label_files_as_people_save_them(tmp_path, text, encoding):
    records = labelled(tmp_path, text, encoding).records
    assert [(record.path.name, record.patient) for record in records] == [("1.png", "007"), ("01.png", "7")]
    assert targets_of(records, ["absent", "ödem", "normal"], tmp_path) == [2, 1]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("file,label\ngone.png,a\n1.png,\n", r"(?s)line 2: there is no file 'gone.png'.*line 3: '1.png' has no label"),
        ("file,label\nx,a\n", r"a/x.png or .*b/x.png"),
        ("file,label\n1.png,a\nimages/1.png,b\n", "lines 2 and 3"),
        ("file,label,patient\n1.png,a,\n", "line 2: '1.png' has no patient"),
        ("file,label,patient,split\n1.png,a,p,train\n01.png,a,p,test\n", "patient 'p' is in the splits test and train"),
        ("file,label,split\n1.png,a,tset\n", "'tset'"),
        ("file,label\n1.png,a,b\n", "more cells"),
        ('file,label\n1.png,"a\n01.png,b\n', "line 2"),
        ('file,label,note\n1.png,a,"unclosed\n01.png,b,\n', "line 2"),
        ("file,label,class\n1.png,a,b\n", "'label' and 'class'"),
        ("1.png,a\n", "needs a header"),
    ],
)
def test_a_problem_in_a_label_file_is_named(tmp_path, text, pattern):
    with pytest.raises(UserError, match=pattern):
        labelled(tmp_path, text)


def test_class_folders_with_clutter(tmp_path):
    touch(tmp_path, "b/deep/1.png", "a/2", "a/._2.png", "a/Thumbs.db", ".cache/3.png", "README.md")
    listing = read_listing(tmp_path)
    assert [(record.label, record.path.name) for record in listing.records] == [("a", "2"), ("b", "1.png")]
    assert not listing.has_splits


def test_split_folders(tmp_path):
    touch(tmp_path, "train/a/1.png", "train/b/2.png", "Val/a/3.png", "test/b/4.png", "public/5.png")
    listing = read_listing(tmp_path)
    assert classes_of(listing.split("train")) == ["a", "b"]
    assert [record.path.name for record in listing.split("test")] == ["4.png"]
    assert read_pool(tmp_path) == [tmp_path / "public" / "5.png"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a/1.png", "2.png"], "has no label"),
        (["train/a/1.png", "b/2.png"], "mixes"),
        (["a/\udcf6.png"], "Rename"),
        ([], "no images"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, words):
    touch(tmp_path, *names)
    with pytest.raises(UserError, match=words):
        read_listing(tmp_path)
