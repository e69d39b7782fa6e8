"""A copy of the deployment that release 57220de stored. tests/released/README.md says what it holds."""

import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "released" / "57220de"


def copy_release(folder):
    """Git keeps no permissions, so they are set here. The server is told where its run and its test images are now."""
    shutil.copytree(RELEASE, folder)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    last_run = folder / "hub/server/last-run.json"
    last_run.write_text(last_run.read_text().replace("/srv/example", str(folder)))
    return folder
