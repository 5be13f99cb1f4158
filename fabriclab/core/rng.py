"""Random streams and identifiers that depend on names alone, never on order or placement."""

from __future__ import annotations

import hashlib
import random

import numpy as np


def stable_hash(*parts: int | str) -> int:
    """64 bits that are the same in every process and Python version."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def stream(seed: int, *name: int | str) -> random.Random:
    """Draw only with `.random()`: Python keeps that method's sequence fixed across versions."""
    return random.Random(stable_hash(seed, *name))


def generator(seed: int, *name: int | str) -> np.random.Generator:
    return np.random.default_rng(stable_hash(seed, *name))
