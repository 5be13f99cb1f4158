"""A mistake that takes a bundled value and one of the user's is named at the user's."""

import pytest

import fabriclab
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import cli, write


def refusal(topology, **options):
    with pytest.raises(fabriclab.ConfigError) as caught:
        fabriclab.check(topology, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "key", "other"),
    [
        ("profile: hpn\nshape:\n  tors: 1", "shape.tors", "shape.planes is 2 in the profile hpn"),
        ("profile: hpn\nshape:\n  xpus: 12", "shape.xpus", "shape.xpus_per_host is 8 in the profile hpn"),
        ("profile: hpn\nshape:\n  xpus_per_host: 5", "shape.xpus_per_host", "xpus is 32 in the profile hpn"),
        ("profile: ub-mesh\nshape:\n  dims: [2, 2]", "shape.dims", "shape.xpus is 64 in the profile ub-mesh"),
        ("profile: rocev2\nlinks:\n  optics: copper", "links.optics", "length is 30m in the profile rocev2"),
        (
            "profile: nvlink\noverrides:\n- {match: nic0-sw0, set: {length: 9m}}",
            "overrides[0].set.length",
            "profile nvlink",
        ),
        ("scale_up:\n  profile: nvlink\n  links: {length: 9m}", "scale_up.links.length", "profile nvlink"),
        ("scale_up:\n  profile: nvlink\n  links: {flit: 20}", "scale_up.links.flit", "profile nvlink"),
    ],
)
def test_in_a_file(tmp_path, text, key, other):
    message = refusal(write(tmp_path, "mine.yaml", text))
    assert f"mine.yaml:3: {key}: " in message and other in message


@pytest.mark.parametrize(
    ("name", "key", "value", "other"),
    [
        ("hpn", "shape.tors", 1, "the profile hpn"),
        ("nvl72-pair", "shape.radix", 16, "shape.hosts_per_segment is 18 in the topology nvl72-pair"),
        ("dgx-h100", "scale_up.links.length", "30m", "scale_up.links.optics is copper in the profile nvlink"),
    ],
)
def test_in_a_change(name, key, value, other):
    message = refusal(name, set={key: value})
    assert ".yaml" not in message and f": {key}: " in message and other in message


@pytest.mark.parametrize("name", catalog.profiles())
def test_every_profile_can_be_either_network(name):
    assert fabriclab.check({"profile": name, "scale_up": {"profile": "nvlink"}}).warnings == []
    assert fabriclab.check("dgx-h100", set={"scale_up.profile": name}).warnings == []


@pytest.mark.parametrize("section", ["scale_up: {xpus: 2}", "faults: [{kill: sw0}]"])
def test_an_inner_profile_cannot_be_a_whole_topology(tmp_path, section):
    write(tmp_path, "inner.yaml", f"profile: nvlink\n{section}")
    message = refusal(write(tmp_path, "mine.yaml", "scale_up:\n  profile: inner.yaml"))
    assert "mine.yaml:2: scale_up.profile: has " in message and "inner.yaml:2" in message


def test_a_bare_name_for_the_section_gets_its_form():
    assert "{profile: ualink}" in refusal("dgx-h100", set={"scale_up": "ualink"})


def test_null_does_not_pass_for_taking_the_section_away():
    assert "write false" in refusal("dgx-h100", set=["scale_up=null"])


def test_too_many_servers_are_refused_at_the_flag():
    message = refusal("dgx-h100", set={"shape.xpus": 9000, "shape.xpus_per_host": 1})
    assert ".yaml" not in message and "the limit is 32,768" in message


def test_a_shape_for_the_domains_replaces_the_planes_of_a_lower_layer():
    result = fabriclab.check("dgx-a100", set={"scale_up.shape": {"kind": "mesh", "dimensions": 1}})
    assert result.networks[1].shape == "mesh"


@pytest.mark.parametrize(
    ("key", "value"), [("scale_up.profile", "ualink"), ("scale_up", {"profile": "ualink"})]
)
def test_another_inner_profile_replaces_the_figures_of_a_recorded_one(key, value):
    ran = load_topology("dgx-h100")
    record = Recorded(Document.of(ran.written, "record"), None, Document.of(ran.above_profile(), "record"))
    changed = load_topology(record, [(key, Document.of(value, "--set"))])
    assert changed.keys.scale_up.transport == load_topology("ualink").keys.transport


def test_show_names_both_profiles_of_a_cluster():
    told = cli("show", "dgx-h100", "--profile").stderr
    assert "show infiniband --profile" in told and "show nvlink --profile" in told
