"""Odd input gets a message that says what to do, and no traceback of ours."""

import pytest

from fabriclab import ConfigError
from tests.support import cli_json, write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("src dst size note\n0 1 4 MiB", ":1: note: .* separate with commas"),
        ("src dst size\n0 1 4 MiB", ":2: has 4 values but the header has 3"),
    ],
)
def test_a_flow_file_with_spaces_refuses_extra_columns(fabric, tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        fabric.run("plain", flows=write(tmp_path, "flows.csv", text))


def test_a_flows_id_is_not_a_comment(fabric, tmp_path):
    path = write(tmp_path, "flows.csv", "id,src,dst,size\n#1,0,1,10\n# a remark, too\n#2,1,0,20")
    assert [flow.size for flow in fabric.run("plain", flows=path).flows] == [10, 20]


@pytest.mark.parametrize("escape", [r"\q", r"\xZZ", r"\U00110000", r"\UFFFFFFFF", r"\ud800"])
def test_a_bad_escape_in_yaml(fabric, tmp_path, escape):
    with pytest.raises(ConfigError) as caught:
        fabric.run(write(tmp_path, "bad.yaml", f'version: 1\nprofile: "{escape}"'))
    assert "bad.yaml:" in str(caught.value)


def test_an_exception_whose_text_cannot_be_made(fabric):
    async def main(xpu):
        class Unspeakable(Exception):
            def __str__(self):
                raise RuntimeError

        raise Unspeakable

    (rank,) = fabric.run("plain", main, ranks=1, check=False).ranks
    assert (rank.error.type, rank.error.message) == ("Unspeakable", "(its text could not be made)")


@pytest.mark.slow
def test_huge_returned_integers(fabric, tmp_path):
    program = write(tmp_path, "job.py", "async def main(xpu):\n    return [2**64, -(10**5000)]")
    assert fabric.run("plain", program, ranks=1).ranks[0].result == [2**64, -(10**5000)]
    result = cli_json("run", "plain", "--program", program, "--ranks=1", "--workers=0")
    assert result["ranks"][0]["result"] == [2**64, hex(-(10**5000))]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("set", 3), ("params", [1]), ("faults", 3), ("faults", [None])],
        *[("seed", 1.5), ("seed", [1]), ("workers", "many"), ("ranks", [2]), ("iters", 0.5), ("root", {})],
        *[("size", [1]), ("dtype", 4), ("op", 1), ("algo", 1), ("collective", 1), ("verbose", "yes")],
        *[("time_limit", 5), ("stall_limit", []), ("sead", 1)],
    ],
)
def test_an_option_of_the_wrong_type_is_named(fabric, key, value):
    with pytest.raises(ConfigError, match=f"^{key}"):
        fabric.run("plain", **{key: value})


def test_a_topology_of_the_wrong_type_is_named(fabric):
    with pytest.raises(ConfigError, match="topology: expected a name, a path or a dict"):
        fabric.run(8)


def test_compute_without_a_unit_shows_how_to_write_one(fabric):
    with pytest.raises(ConfigError, match="as in '5us' or '1e-06s'"):
        fabric.run("plain", lambda xpu: xpu.compute(1e-6), ranks=1)
    assert fabric.run("plain", lambda xpu: xpu.compute("1e-06s"), ranks=1).time_us == 1


def test_a_fault_on_a_host_link_points_to_the_nics_cable(fabric):
    with pytest.raises(ConfigError, match=r"host link, .* name its NIC's cable"):
        fabric.run("plain", faults=["blackhole=xpu0-nic0"])
