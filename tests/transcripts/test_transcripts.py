from pathlib import Path

import pytest

from restante.runtime.ledger import deletes
from tests.transcripts.interpreter import rewritten

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.txt")), ids=lambda path: path.stem)
def test_the_ledger_does_what_the_transcript_shows(path, tmp_path):
    assert rewritten(path.read_text(), tmp_path) == path.read_text()


def test_a_broken_rule_changes_a_transcript(monkeypatch, tmp_path):
    monkeypatch.setattr(deletes, "must_wait", lambda *_: False)
    text = (FOLDER / "deletes.txt").read_text().partition("# The order raises")[0]
    waits = "delete Customer 1: WAITING for Order 10"
    assert waits in text and waits not in rewritten(text, tmp_path)
