"""A copy of the deployment that a release stored. tests/released/README.md says what each holds."""

import json
import shutil
from pathlib import Path

RELEASES = Path(__file__).parents[1] / "released"
RELEASE = RELEASES / "57220de"


def copy_release(folder, name=RELEASE.name):
    """Git keeps no permissions, so they are set here. The server is told where its run and its test images are now."""
    shutil.copytree(RELEASES / name, folder)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    last_run = folder / "hub/server/last-run.json"
    last_run.write_text(last_run.read_text().replace("/srv/example", str(folder)))
    return folder


def kept(now, before):
    """`now` without the keys that have been added since `before`."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: kept(now[key], before[key]) for key in now.keys() & before.keys()}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(kept, now, before))
    return now


def assert_opens_whole(kind, path):
    """Every stored value is written back, in the newest version, and that reads as the same again."""
    document, before = kind.checked(path.read_bytes(), str(path)), json.loads(path.read_bytes())
    now = json.loads(document.encoded())
    assert now.pop("format") == kind.model_fields["format"].default >= before.pop("format")
    if "nonce" in before:  # A study has one name in place of the flags for its layers.
        flags = [name for name in ("middle", "mixed", "merged") if before["model"].pop(name, False)]
        assert [now["model"].get("layers", "last")] == (flags or ["last"])
    assert kept(now, before) == before
    assert kind.checked(document.encoded(), str(path)) == document
