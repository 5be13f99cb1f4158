"""The FEC counters against the binomial distribution, and the finding that is made from them."""

import math
from types import SimpleNamespace

import pytest

import fabriclab
from fabriclab.core.units import NS, US, YEAR
from fabriclab.link.fec_counters import FecCounters, pre_fec_ber
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import Fec, LinkSettings
from fabriclab.orchestrator.diagnosis.optics import DYING_BER
from fabriclab.orchestrator.records.folder import read_observation
from fabriclab.orchestrator.results.metrics import Exposition
from fabriclab.orchestrator.results.recent_errors import RecentErrors
from tests.support import counted, run

RATE = 400 * 10**9
# The symbols of a codeword, those of them that are data, and how many bad ones it corrects.
CODES = {"rs544": (544, 514, 15), "rs272": (272, 257, 7)}


class Decoder:
    def __init__(self, fec, ber, seed=0):
        self.clock = SimpleNamespace(now=0)
        self.reading = PortReading(0)
        context = SimpleNamespace(queue=self.clock, fabric=SimpleNamespace(seed=seed))
        self.counters = FecCounters(context, "a->b", self.reading)
        self.fec = Fec(fec)
        self.set_ber(ber)

    def set_ber(self, ber):
        self.counters.follow(LinkSettings(rate=RATE, delay=0, fec=self.fec, ber=ber))

    def at(self, time):
        self.clock.now = time
        reading = self.reading.__copy__()
        self.counters.add_to(reading)
        return reading


def binomial(n, ber, symbols):
    bad = 1 - (1 - ber) ** 10
    return math.comb(n, symbols) * bad**symbols * (1 - bad) ** (n - symbols)


def near(expected):
    """Within four standard deviations of a count."""
    return pytest.approx(expected, abs=4 * math.sqrt(expected) + 1)


def recorded(tmp_path, ber, name="run", *, faults=(), keys=(), **options):
    keys = {"links.fec": "rs544", "links.ber": ber, **dict(keys)}
    options = {"size": "128KiB", "iters": 2, "workers": 0, **options}
    result = run(xpus=4, set=keys, faults=faults, out=tmp_path / name, **options)
    ports = [port for life in read_observation(tmp_path / name).lives for port in life.reading.ports]
    return result, ports


@pytest.mark.parametrize("fec", CODES)
@pytest.mark.parametrize("ber", [1e-6, 2e-4, 1.5e-3])
def test_every_counter_and_bin_follows_the_binomial(fec, ber):
    n, k, t = CODES[fec]
    port = Decoder(fec, ber).at(10_000 * US)
    codewords = RATE // 100 // (10 * k)
    bins = [codewords * binomial(n, ber, symbols) for symbols in range(1, t + 1)]
    assert port.fec_codewords == codewords
    assert [*port.fec_histogram, *[0] * t][:t] == list(map(near, bins))
    assert port.fec_corrected == near(sum(bins))
    assert port.fec_symbols == pytest.approx(sum(i * each for i, each in enumerate(bins, 1)), rel=0.05)
    assert port.fec_uncorrectable == near(codewords * sum(binomial(n, ber, i) for i in range(t + 1, 60)))


def test_counters_never_fall_and_do_not_depend_on_being_read():
    watched = Decoder("rs544", 2e-3)
    readings = [watched.at(step * 37 * NS) for step in range(200)]
    for field in ("fec_codewords", "fec_corrected", "fec_symbols", "fec_uncorrectable"):
        counts = [getattr(each, field) for each in readings]
        assert counts == sorted(counts) and counts[-1]
    assert readings[-1] == Decoder("rs544", 2e-3).at(199 * 37 * NS)
    assert readings[-1] != Decoder("rs544", 2e-3, seed=1).at(199 * 37 * NS)


def test_a_year_is_counted_at_once():
    assert pre_fec_ber(Decoder("rs544", 1e-5).at(YEAR)) == pytest.approx(1e-5, rel=1e-3)


def test_a_long_clean_time_does_not_dilute_the_inferred_rate():
    decoder = Decoder("rs544", 0)
    decoder.at(10_000 * US)
    decoder.set_ber(2e-4)
    assert pre_fec_ber(decoder.at(10_100 * US)) == pytest.approx(2e-4, rel=0.1)


@counted(40, 20_000)
@pytest.mark.parametrize("fec", CODES)
def test_the_worst_healthy_optic_is_never_taken_for_a_dying_one(fec, count):
    for seed in range(count):
        time = 2 ** (seed % 8) * US
        assert (pre_fec_ber(Decoder(fec, 1e-5, seed).at(time)) or 0) < DYING_BER
        assert pre_fec_ber(Decoder(fec, 2e-4, seed).at(10 * US + time)) > DYING_BER


@pytest.mark.slow
def test_the_drill_names_it_with_no_frame_lost_and_the_run_unchanged(tmp_path):
    (drill,) = fabriclab.drill("dying-optic", workers=0, out=tmp_path / "run").to_json()["drills"]
    assert drill["ok"] and drill["slowdown"] == 1
    assert not fabriclab.drill("dying-optic", workers=0, set={"faults": []}).ok
    (finding,) = fabriclab.diagnose(tmp_path / "run").findings
    assert float(finding.evidence.split("about ")[1].split(",")[0]) == pytest.approx(2e-4, rel=0.15)
    assert "Error correction" in fabriclab.report(tmp_path / "run").page.read_text()

    observation = read_observation(tmp_path / "run")
    exposition = Exposition(observation.plan)
    families = [
        *exposition.counters(exposition.counted_in(observation)),
        *exposition.gauges(observation, set(), {}, is_idle=True),
    ]
    samples = {family.name.removeprefix("fabriclab_link_"): family.samples for family in families}
    assert {each.labels["link"] for each in samples["pre_fec_ber"] if each.value >= DYING_BER} == {
        "nic5-leaf1"
    }
    assert max(samples["fec_corrected_symbols"], key=lambda each: each.value).labels["link"] == "nic5-leaf1"


def test_the_gauge_falls_after_a_repair_in_mid_job_and_follows_a_restart():
    decoder, recent = Decoder("rs544", 2e-4), RecentErrors()

    def scrape(decoder, time):
        port = decoder.at(time)
        recent.note([port])
        return recent.ber(port)

    assert [scrape(decoder, time * US) for time in (50, 300, 301)] == pytest.approx([2e-4] * 3, rel=0.1)
    decoder.set_ber(1e-7)
    assert [scrape(decoder, time * US) > DYING_BER for time in (400, 600, 900)] == [True, True, False]
    assert pre_fec_ber(decoder.at(900 * US)) > DYING_BER
    assert scrape(Decoder("rs544", 2e-4), 50 * US) > DYING_BER


def test_frames_that_bit_errors_lose_show_as_uncorrectable_codewords(tmp_path):
    result, ports = recorded(tmp_path, 1.6e-3, iters=8)
    assert result.counters.lost > 50 and all(port.fec_uncorrectable for port in ports if port.lost)
    expected = sum(port.fec_codewords for port in ports) * sum(
        binomial(544, 1.6e-3, i) for i in range(16, 60)
    )
    assert sum(port.fec_uncorrectable for port in ports) == pytest.approx(expected, rel=0.15)


def test_other_loss_moves_no_fec_counter_and_a_dark_link_counts_nothing(tmp_path):
    keys = {"links.loss": 0.05, "shape.planes": 2}
    result, ports = recorded(tmp_path, 0, keys=keys, faults=["down=nic1-sw0,at=1us"])
    assert result.counters.lost and not any(port.fec_corrected or port.fec_uncorrectable for port in ports)
    assert [port.fec_codewords for port in ports if port.is_dark] == [RATE // 10**6 // 5140] * 2


def test_bad_optics_everywhere_are_one_finding(tmp_path):
    recorded(tmp_path, 2e-4, keys={"shape.planes": 2})
    (finding,) = fabriclab.diagnose(tmp_path / "run").findings
    assert finding.cause == "dying-optic" and "8 of 8 cables" in finding.evidence


@pytest.mark.slow
def test_the_counters_are_the_same_in_every_placement_and_over_a_restart(tmp_path):
    options = {"keys": {"shape.planes": 2}, "faults": ["kill=sw0,at=2us,duration=3us"]}
    _, in_one = recorded(tmp_path, 1e-4, "one", **options)
    _, in_three = recorded(tmp_path, 1e-4, "three", workers=3, **options)
    assert in_one == in_three and all(port.fec_corrected for port in in_one)
    assert "dying-optic" in [each.cause for each in fabriclab.diagnose(tmp_path / "one").findings]
