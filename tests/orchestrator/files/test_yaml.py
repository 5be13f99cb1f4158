import math
import unicodedata

import pytest
from ruamel.yaml import YAML

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.experiments.drill.schema import DrillFile
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from tests.support import run, write


def read(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text, encoding="utf-8")
    return read_yaml(tmp_path / "file.yaml")


@pytest.mark.parametrize(
    "text",
    [
        'tag: "run   #7"\nkey: "k:\tv"\n',
        "text: |\n  one  \n  # two\n  \tthree\n  four:\t4\nlast: 1\n",
        "quoted: 'a\u00a0b\u200b'\nplain: a\u00a0b\nfolded: >\n  a\u202fb\n  c\n",
        "%YAML 1.1\n---\nflags: [yes, on, No, off]\noctal: 010\nminutes: 1:30\n",
        "flags: [yes, !!bool yes, True]\nnumbers: [010, 0o10, 0x10, 1_000, 1e3, .inf, -.inf, ~]\n",
        "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\n",
    ],
)
def test_values_are_those_that_the_library_loads(tmp_path, text):
    assert read(tmp_path, text).data == YAML(typ="safe", pure=True).load(text)


def test_not_a_number_is_a_number(tmp_path):
    assert math.isnan(read(tmp_path, "a: .nan").data["a"])


def test_odd_blanks_are_spaces_between_values_and_stay_inside_them(tmp_path):
    text = '\u200b\u200ba:\t"x\u00a0\t# y"\t# note\n\t\nb:\n\u00a0\u00a0c:\u00a0"\u200bz"\n'
    assert read(tmp_path, text).data == {"a": "x\u00a0\t# y", "b": {"c": "\u200bz"}}


def test_aliases_are_bounded_by_their_text(tmp_path):
    with pytest.raises(ConfigError, match="aliases expand to more than 16 MiB"):
        read(tmp_path, f"a: &a {'x' * 40_000}\nb: [{'*a, ' * 500}]")


def test_laying_one_document_over_another_keeps_each_values_place():
    lower = Document(
        {"a": [{"b": 1}], "c": 1}, {(): "l:1", ("a",): "l:2", ("a", 0): "l:3", ("a", 0, "b"): "l:4"}
    )
    lower.overlay(Document({"a": [{"b": 2}]}, {(): "u:1", ("a",): "u:2", ("a", 0): "u:3"}))
    assert lower.origin(("a", 0, "b")) == "u:3"
    assert lower.part("a").origin((0, "b")) == "u:3"


def test_a_drills_bounds_as_people_write_them(tmp_path):
    def slowdown(bound):
        drill = read(tmp_path, f"topology: plain\nexpect:\n  slowdown: {bound}")
        return validate(DrillFile, drill).expect.slowdown.max

    assert slowdown("{max: 2x}") == 2
    with pytest.raises(ConfigError, match=r":3: expect\.slowdown\.max: the comma in 1,5 ends the value"):
        slowdown("{max: 1,5}")


def test_a_seed_of_thousands_of_digits_is_refused():
    with pytest.raises(ConfigError, match="thousands of digits"):
        run(seed=16**5000)


def test_a_jobs_name_gives_the_same_run_in_either_form_of_unicode():
    def digest(form):
        name = unicodedata.normalize(form, "café")
        return fabriclab.run("plain", job={"jobs": [{"name": name, "xpus": 2, "size": 64}]}).digest

    assert digest("NFD") == digest("NFC")


def test_a_job_cannot_name_xpus_past_the_last(tmp_path):
    path = write(tmp_path, "jobs.yaml", "jobs:\n  - {name: a, xpus: xpu6..9, size: 64}")
    with pytest.raises(ConfigError, match=r":2: jobs\[0\]\.xpus: 'xpu6\.\.9' goes past the last, xpu7"):
        fabriclab.run("plain", job=path)


def test_a_job_that_repeats_a_pattern_is_refused_before_all_are_expanded():
    with pytest.raises(ConfigError, match="names more than the 8 xPUs"):
        fabriclab.run("plain", job={"jobs": [{"name": "a", "xpus": ["xpu*"] * 1000}]})
