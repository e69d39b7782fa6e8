"""What the Python API returns: a plain dictionary that also shows itself in a notebook."""

import html
from collections.abc import Mapping
from typing import Any


class Shown(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any], *, page: str | None = None, words: str = "") -> None:
        super().__init__(values)
        self._page, self.words = page, words

    def _repr_html_(self) -> str:
        if self._page is None:
            return f"<pre>{html.escape(self.words)}</pre>"
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox="allow-downloads" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'
