"""Data that the page's scripts read. It is compressed, since layers' names fill most of it."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any


def packed(content: Any) -> str:
    """The reverse of `unpacked` in page.js."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
