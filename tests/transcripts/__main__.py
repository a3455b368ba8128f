"""Rewrites the output in every transcript. Review the result with `git diff`."""

import logging
import tempfile
from pathlib import Path

from tests.transcripts.interpreter import rewritten

logging.disable(logging.ERROR)
for path in Path(__file__).parent.glob("*.txt"):
    with tempfile.TemporaryDirectory() as folder:
        path.write_text(rewritten(path.read_text(), Path(folder)))
