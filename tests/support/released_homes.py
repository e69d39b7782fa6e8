"""A copy of the deployment that a release stored. tests/released/README.md says what each holds."""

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
