import importlib
import sys

import pytest

from tests.support import write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules of a user's, imports the last as the user would, and forgets them all afterwards."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    tops = set()

    def create(sources):
        for name, source in sources.items():
            path = folder / f"{name}.py"
            path.parent.mkdir(exist_ok=True)
            write(path.parent, path.name, source)
            tops.add(name.partition("/")[0])
        importlib.invalidate_caches()
        return importlib.import_module(name.replace("/", "."))

    create.folder = folder
    yield create
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]
