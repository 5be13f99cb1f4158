import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabriclab import ConfigError
from fabriclab.core.units import (
    parse_clock_time,
    parse_delay,
    parse_probability,
    parse_rate,
    parse_size,
    parse_time,
)


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_rate, "400Gbps", 400 * 10**9),
        (parse_rate, "400 Gb/s", 400 * 10**9),
        (parse_rate, "400 gbit/s", 400 * 10**9),
        (parse_rate, "50GB/s", 400 * 10**9),
        (parse_rate, "1.6Tbps", 1600 * 10**9),
        (parse_rate, "100G", 100 * 10**9),
        (parse_rate, "100 GbE", 100 * 10**9),
        (parse_rate, "1.6T", 1600 * 10**9),
        (parse_rate, "1GiB/s", 8 * 2**30),
        (parse_time, "1.5us", 1_500_000),
        (parse_time, "1.5 \u00b5s", 1_500_000),
        (parse_time, "1.5 \u03bcs", 1_500_000),
        (parse_time, "1e-3 ms", 1_000_000),
        (parse_time, "4.96ns", 4960),
        (parse_time, 0, 0),
        (parse_time, "1.5min", 90 * 10**12),
        (parse_time, "30d", 30 * 86_400 * 10**12),
        (parse_time, "5 y", 5 * 365 * 86_400 * 10**12),
        (parse_size, "64KiB", 65_536),
        (parse_size, "1MB", 10**6),
        (parse_size, "1M", 2**20),
        (parse_size, "1.5 kib", 1536),
        (parse_size, 2e6, 2_000_000),
        (parse_probability, "0.1%", 0.001),
        (parse_probability, "1e-4", 0.0001),
        (parse_probability, 1, 1.0),
    ],
)
def test_quantities_read_as_people_write_them(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "complaint"),
    [
        (parse_time, 100, "no unit"),
        (parse_time, "-1us", "negative"),
        (parse_time, "1e30s", "limit"),
        (parse_clock_time, "101d", "a run lasts for at most 100 days"),
        (parse_delay, "11d", "at most 10 days"),
        (parse_time, "5m", "not a unit"),
        (parse_rate, "400", "no unit"),
        (parse_rate, "400GB", "not a unit"),
        (parse_rate, "100GBPS", "bits or bytes"),
        pytest.param(parse_rate, 16**5000, "thousands of digits is not a rate", id="huge"),
        (parse_rate, 0, "out of range"),
        (parse_size, "1.5", "whole number"),
        (parse_size, "8Mb", "not a unit"),
        (parse_size, "1,5MB", "not a size"),
        (parse_probability, 2, "not a probability"),
        (parse_probability, True, "not a probability"),
        (parse_probability, float("nan"), "not a probability"),
    ],
)
def test_doubtful_quantities_are_refused(parse, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(text)


@given(st.text("0123456789.eE+-_ %kKmMgGiBbps/un\u0663", max_size=12) | st.floats() | st.integers())
def test_any_text_gives_a_number_or_a_config_error(text):
    for parse in (parse_time, parse_size, parse_rate, parse_probability):
        with contextlib.suppress(ConfigError):
            assert parse(text) >= 0
