"""Feeds damaged and hostile input to the parsers that we wrote, under a cap on memory and time.

    python tests/support/fuzzing.py CASES [SEED [PARSER...]]

Each case changes a sound sample in a few ways. A parser may take it, or refuse it in words. Anything else is printed,
with the seed that gives it as the first case.
"""

import copy
import io
import json
import random
import re
import sys
import tempfile
import tomllib
import traceback
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
from flwr.app import Message
from PIL import Image
from pydicom import uid

from capped import GIB, cap, peak_memory
from dicoms import ENCODERS, table, write_dicom
from dopafed_client.node.join import read_invite
from dopafed_common.data.categories import classes_of
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode, decode_resized
from dopafed_common.data.listing import list_examples
from dopafed_common.errors import UserError
from dopafed_common.study.describe import facts, stage_words
from dopafed_common.study.file import read_plan
from dopafed_common.study.terms import Study
from dopafed_common.wire import flower, messages
from dopafed_common.wire.frames import FrameError, frames
from dopafed_common.wire.frames import messages as unframed

RELEASED = Path(__file__).parents[1] / "released"
NUMBERS = [0, -1, 1, 2, 4, 255, 65535, 2**31, 2**63, 10**99, 10**400, 0.5, 1e-320, 1e308, float("nan"), float("inf")]
WORDS = [
    "",
    " ",
    "\0",
    "\x1b[2J",
    "\ud800",
    "~nobody-at-all/x",
    "..",
    "x" * 300,
    "(" * 400,
    "a{99999999999}",
    "training",
]
VALUES = [*NUMBERS, *WORDS, True, False, None, [], {}, [[]], {"kind": "\x1b[2J"}, "9" * 400]
PIECES = [
    *(
        text.encode()
        for text in ['"', ",", ";", "\t", "\n", "\r", "|", "[", "=", ".", "/", "\\", "\0", "\u2028", "1e999"]
    ),
    *(b"9" * 400, b"9" * 5000, b"[" * 2000, b'{"a":' * 2000, b"a." * 2000, b"x" * 300, b"0x" + b"f" * 5000),
    *(b"\xff\xfe", b"\xff" * 4, bytes(4), b"\xff\xd9", b"\xfe\xff\x00\xe0", b"\x7f\xff"),
]


def damaged(chance, content):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 4])):
        place, piece = chance.randrange(len(content) + 1), chance.choice(PIECES)
        match chance.randrange(6):
            case 0 | 1:
                content[place : place + 1] = chance.randbytes(1)
            case 2:
                content[place : place + len(piece[:4])] = piece[:4]
            case 3:
                content[place:place] = piece
            case 4:
                del content[place : place + chance.choice([1, 8, len(content)])]
            case 5 if numbers := list(re.finditer(rb"[0-9]+", content)):
                content[slice(*chance.choice(numbers).span())] = str(chance.choice(NUMBERS)).encode()
    return bytes(content)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def changed(chance, document, others):
    """With values that are extreme, missing, or those of the same key in another sample."""
    document = copy.deepcopy(document)
    for _ in range(chance.choice([1, 1, 2, 3])):
        holder, key = chance.choice(list(places(document)) or [(document, "name")])
        other = chance.choice(others)
        match chance.randrange(5):
            case 0 if isinstance(holder, list) or key in holder:
                del holder[key]
            case 1:
                document |= copy.deepcopy(dict([chance.choice(list(other.items()))]))
            case 2 if alike := [there[name] for there, name in places(other) if name == key]:
                holder[key] = copy.deepcopy(chance.choice(alike))
            case _:
                holder[key] = copy.deepcopy(chance.choice(VALUES))
    return document


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def hostile_json(chance, samples):
    sample = chance.choice(samples)
    if chance.random() < 0.25:
        return damaged(chance, json.dumps(sample).encode())
    return json.dumps(changed(chance, sample, samples)).encode()


def hostile_zip(chance, content):
    if chance.random() < 0.2:
        return damaged(chance, content)
    with zipfile.ZipFile(io.BytesIO(content)) as sound, zipfile.ZipFile(packed := io.BytesIO(), "w") as other:
        chosen = chance.choice([name for name in sound.namelist() if "theme" not in name])
        for name in sound.namelist():
            other.writestr(name, damaged(chance, sound.read(name)) if name == chosen else sound.read(name))
    return packed.getvalue()


def label_tables(folder):
    for name in "abc":
        Image.new("L", (4, 4)).save(folder / f"{name}.png")
    texts = [
        "file,label,patient,split\na.png,x,1,train\nb,y|x,2,test\nC:\\c.png,,3,public\n",
        'Export\nimage;x;y;set\n"a.png";1;0;train\nb.png;0;-1;val\n="c";;;other\n',
    ]
    book, workbook, archive = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["file", "label", "patient"], ["a.png", 1, 7], ["b.png", 2.5, 8]):
        book.active.append(row)
    book.save(workbook)
    np.savez(archive, train_images=np.zeros((2, 2, 2), np.uint8), train_labels=np.eye(2, dtype=np.uint8))

    def case(chance):
        path = folder / chance.choice(["labels.csv"] * 4 + ["labels.xlsx", "labels.npz"])
        if path.suffix == ".csv":
            path.write_bytes(damaged(chance, chance.choice(texts).encode(chance.choice(["utf-8", "utf-8", "utf-16"]))))
        else:
            path.write_bytes(hostile_zip(chance, (workbook if path.suffix == ".xlsx" else archive).getvalue()))
        listing = list_examples(
            path, classes=chance.choice([None, ["x", "y"]]), multi_label=chance.choice([None, True])
        )
        classes_of(listing.records, listing.columns)
        for record in listing.records:
            decode(read_file(record.path), "image")

    return case


def invitations(folder):
    samples = [json.loads((RELEASED / "57220de" / "west.invite").read_bytes())]

    def case(chance):
        (folder / "invite").write_bytes(hostile_json(chance, samples))
        read_invite(folder / "invite")[1].flaw()

    return case


def study_files(folder):
    texts = [path.read_text() for path in sorted(RELEASED.glob("57220de/studies/*.toml"))]
    texts.append(
        '[model]\nname = "a"\n[data]\ntest = "b"\ntest_reading = {patient_pattern = "(a)", aliases = {a = "b"}}'
    )
    samples = list(map(tomllib.loads, texts))

    def case(chance):
        if chance.random() < 0.3:
            content = damaged(chance, chance.choice(texts).encode())
        else:
            values = changed(chance, chance.choice(samples), samples)
            content = "\n".join(f"{key} = {as_toml(value)}" for key, value in values.items()).encode()
        (folder / "study.toml").write_bytes(content)
        read_plan(folder / "study.toml").encoded()

    return case


def frozen_studies(_):
    """Both as earlier releases stored them, which is how they are upgraded, and in today's format."""
    stored = [path.read_bytes() for path in sorted(RELEASED.rglob("study.json"))]
    samples = [json.loads(document) for document in stored]
    samples += [json.loads(Study.read(document, "It").terms.encoded()) | {"archived": False} for document in stored]

    def case(chance):
        terms = Study.read(hostile_json(chance, samples), "It").terms
        facts(terms)
        for stage in terms.stages:
            stage_words(terms, stage)

    return case


def wire_messages(_):
    flower.start_run(1)
    result, digest = json.loads((RELEASED / "format-3" / "result.json").read_bytes()), "0" * 64
    outcome = {key: result[key] for key in messages.Outcome.model_fields if key in result}
    headers = [
        (messages.Introduction, {"hospital": "north"}),
        (messages.PoolPart, {"digest": digest, "first": 0, "sizes": [1, 2]}),
        (messages.Round, {"digest": digest, "stage": "training", "number": 1, "roster": []}),
        (messages.Finish, {"digest": digest, "outcome": outcome, "student_size": 3}),
    ]

    def case(chance):
        kind, sample = chance.choice(headers)
        if chance.random() < 0.6:
            kind.checked(hostile_json(chance, [sample]), "The header")
            return
        message = Message(messages.pack(kind.checked(json.dumps(sample), "The sample"), b"abc"), 5, messages.ROUND)
        message.metadata.created_at = 1.0
        content = flower.to_bytes(message)
        (whole,) = frames(damaged(chance, content)) if chance.random() < 0.7 else [damaged(chance, *frames(content))]
        cut = chance.randrange(8, len(whole) + 9)
        for received in map(flower.from_bytes, unframed(filter(None, [whole[:cut], whole[cut:]]))):
            if received.has_content():
                kind.checked(messages.unpack(received.content)[0], "The header")

    return case


def dicom_files(folder):
    grey, samples = np.arange(2 * 12 * 16, dtype=np.uint16).reshape(2, 12, 16), []
    palette = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"Segmented{colour}PaletteColorLookupTableData"] = np.array([0, 1, 5, 1, 255, 999], "<u2").tobytes()
    for syntax, tags in [
        *((syntax, {}) for syntax in (*ENCODERS, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian)),
        (uid.ImplicitVRLittleEndian, {"VOILUTSequence": table(range(9)), "RescaleSlope": 2}),
        (uid.ExplicitVRLittleEndian, palette),
    ]:
        pixels = grey.astype(np.uint8) if syntax == uid.JPEGBaseline8Bit else grey
        samples.append(
            write_dicom(folder / "a", pixels, syntax, frames=True, SOPInstanceUID="1.2", **tags).read_bytes()
        )

    def case(chance):
        sample = chance.choice(samples)
        start = chance.choice([128, max(sample.find(b"\xe0\x7f\x10\x00"), 128)])
        seen = decode_resized(sample[:start] + damaged(chance, sample[start:]), "image", None, 8)
        assert seen.shape == (3, 8, 8)
        assert 0 <= seen.min() <= seen.max() <= 1

    return case


PARSERS = {
    parser.__name__: parser
    for parser in (label_tables, invitations, study_files, frozen_studies, wire_messages, dicom_files)
}


def outcome_of(case, chance):
    try:
        case(chance)
    except (UserError, FrameError) as error:
        words = str(error)
        assert "\x1b" not in words, "the message would redraw a terminal"
        assert "memory that is free" not in words, "a limit let through more than the cap"
        return "refused"
    return "taken"


def main(cases, first_seed=0, *names):
    cap(3 * GIB, 120 + int(cases))
    findings = {}
    for name in names or PARSERS:
        counts = {"taken": 0, "refused": 0}
        with tempfile.TemporaryDirectory() as folder:
            case = PARSERS[name](Path(folder))
            for seed in range(int(first_seed), int(first_seed) + int(cases)):
                try:
                    counts[outcome_of(case, random.Random(seed))] += 1
                except Exception as error:
                    place = name, type(error), traceback.extract_tb(error.__traceback__)[-1].lineno
                    findings.setdefault(place, f"{name}, seed {seed}:\n{traceback.format_exc(-4)[-2000:]}")
        print(json.dumps({"parser": name, "peak": peak_memory()} | counts), flush=True)
    sys.exit("\n".join(findings.values()) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
