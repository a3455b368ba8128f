from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """Every test in this folder is slow. The hook gets those of all folders."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)
