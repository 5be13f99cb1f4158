"""Finds a dying optic in the FEC counters, which show it long before it loses a frame."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.units import SECOND, YEAR, format_time
from fabriclab.link import fec
from fabriclab.link.fec_counters import pre_fec_ber
from fabriclab.model.channels import cable_of
from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View

# Five times the pre-FEC BER of the worst healthy optics in optics.yaml. The alert OpticDying has it too.
DYING_BER = 5e-5
# More cables than this, and most of those that count codewords, are the fabric's trouble and not their own.
_MANY_CABLES = 4


def dying(view: View) -> Iterator[Finding]:
    """Names each cable by its worse direction, the worst first. If most are bad, only the worst is named."""
    rated = [(ber, port) for port in view.ports if (ber := pre_fec_ber(port)) and ber >= DYING_BER]
    worst: dict[int, tuple[float, PortReading]] = {}
    for ber, port in sorted(rated, key=lambda each: -each[0]):
        worst.setdefault(cable_of(port.channel), (ber, port))
    with_fec = {cable_of(port.channel) for port in view.ports if port.fec_codewords}
    for ber, port in worst.values():
        name = view.cable_name(port.channel)
        evidence = _evidence(view, port, ber)
        if len(worst) > max(_MANY_CABLES, len(with_fec) / 2):
            evidence += f"; it is the worst, but {len(worst):,} of {len(with_fec):,} cables are as bad"
            advice = "look for a cause that they share: the kind of optics, their length, heat"
            yield Finding(Cause.DYING_OPTIC, name, evidence, advice)
            return
        yield Finding(Cause.DYING_OPTIC, name, evidence, "drain the link, then clean or replace its optics")


def _evidence(view: View, port: PortReading, ber: float) -> str:
    code = fec.code_of(port.fec)
    assert code
    about = "at least" if port.fec_uncorrectable > port.fec_corrected else "about"
    evidence = (
        f"the pre-FEC BER on {view.direction(port.channel)} is {about} {ber:.1e}, where a healthy one is "
        f"below {DYING_BER:.0e}: {port.fec_corrected:,} of {port.fec_codewords:,} codewords were corrected, "
        f"the worst in {len(port.fec_histogram)} of the {code.t} symbols that {port.fec} can; "
        f"uncorrectable: {port.fec_uncorrectable:,}; frames lost: {port.lost:,}"
    )
    failures_a_second = port.rate / code.data_bits * fec.uncorrectable(code, ber)
    if not port.fec_uncorrectable and failures_a_second * YEAR > SECOND:
        # The interval goes with a high power of the BER, so only its first digit means anything.
        number, unit = format_time(SECOND / failures_a_second).split()
        first_digit = float(f"{float(number):.0e}")
        evidence += f"; at this BER, expect an uncorrectable one about every {first_digit:g} {unit}"
    return evidence
