import importlib.util

import pytest

import fabriclab
from tests.support import ROOT


def test_the_error_says_what_to_install(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find(name, *rest)
    )
    with pytest.raises(fabriclab.ConfigError, match=r"pip install 'fabriclab\[torch\]'"):
        fabriclab.run("plain", script=ROOT / "examples/transformer.py")


@pytest.mark.parametrize(
    "options", [{"max_restarts": 1}, {"script": "a.py", "size": 8}, {"script": "a.py", "module": "a"}]
)
def test_the_options_of_a_script_mix_with_no_others(options):
    with pytest.raises(fabriclab.ConfigError, match="leave"):
        fabriclab.run("plain", **options)
