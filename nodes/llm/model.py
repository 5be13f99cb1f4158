"""The shape of a transformer, and the parameters and FLOPs that follow from it. Biases are left out."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.units import shown

MAX_LAYERS = 4096
MAX_SEQ = 2**26
MAX_END_LAYERS = 64
_MAX_WIDTH = 2**24
_REQUIRED = ("layers", "hidden", "heads", "ffn", "vocab")
_USUAL_SEQ = 4096
_LONGEST_NAME = 60


class Model(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    ffn: int
    vocab: int
    # Whether a feed-forward network has three matrices, as with SwiGLU, and not two.
    gated: bool
    # Whether the output layer has the embedding's weights.
    tied: bool
    # With no experts the model is dense. Otherwise only its first `dense_layers` are.
    experts: int
    top_k: int
    expert_ffn: int
    shared_ffn: int
    dense_layers: int
    # Multi-head latent attention (MLA), if `kv_rank` is above 0. Queries and keys are `rope_size` longer.
    q_rank: int
    kv_rank: int
    rope_size: int
    # The defaults of the job's parameters of these names.
    seq: int
    end_layers: int

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers

    @property
    def _query_and_value(self) -> int:
        """The elements of one head."""
        return self.head_size + self.rope_size + self.value_size

    @property
    def query_width(self) -> int:
        """The elements of a token's queries, and of the attention's output for it."""
        return self.heads * self._query_and_value

    @property
    def kv_width(self) -> int:
        """The elements of a token's keys and values."""
        return self.kv_heads * self._query_and_value

    @property
    def attention_weights(self) -> int:
        if not self.kv_rank:
            return self.hidden * (self.query_width + self.kv_width)
        queries = self.heads * (self.head_size + self.rope_size)
        to_queries = self.q_rank * (self.hidden + queries) if self.q_rank else self.hidden * queries
        to_latent = self.hidden * (self.kv_rank + self.rope_size)
        from_latent = self.kv_rank * self.heads * (self.head_size + self.value_size)
        return to_queries + to_latent + from_latent + self.heads * self.value_size * self.hidden

    def score_flops(self, seq: int) -> int:
        """Those of one token's forward pass against every key and value. A causal mask saves none."""
        return 2 * seq * self.query_width

    @property
    def ffn_matrices(self) -> int:
        return 3 if self.gated else 2

    def ffn_weights(self, layer: int) -> int:
        """Those that every token passes: the dense network, or else the router and the shared experts."""
        if not self.is_sparse(layer):
            return self.ffn_matrices * self.hidden * self.ffn
        return self.hidden * (self.experts + self.ffn_matrices * self.shared_ffn)

    @property
    def expert_weights(self) -> int:
        """Those of one routed expert."""
        return self.ffn_matrices * self.hidden * self.expert_ffn

    def common_parameters(self, layer: int) -> int:
        """All of a layer but its routed experts. It has two norms."""
        return self.attention_weights + self.ffn_weights(layer) + 2 * self.hidden

    def routed_parameters(self, layer: int) -> int:
        return self.experts * self.expert_weights if self.is_sparse(layer) else 0

    @property
    def embedding_weights(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        layers = range(self.layers)
        in_layers = sum(self.common_parameters(layer) + self.routed_parameters(layer) for layer in layers)
        embeddings = 1 if self.tied else 2
        return in_layers + embeddings * self.embedding_weights + self.hidden


@functools.cache
def bundled_models() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def parse_model(value: object) -> Model:
    """A bundled name or a mapping. The orchestrator has turned a config.json into a mapping by now."""
    if isinstance(value, Mapping):
        return _from_keys({str(key).lower(): each for key, each in value.items()})
    name = str(value).strip().lower()
    if name not in bundled_models():
        raise ConfigError(
            f"{shown(value)} is not a bundled model, a config.json or a mapping such as {{layers: 32, ...}}; "
            f"{suggest(name, bundled_models())}"
        )
    return _from_keys({"name": name, **bundled_models()[name]})


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"expected true or false, not {shown(value)}")
    return word in ("true", "yes", "on", "1")


def _from_keys(keys: dict[str, Any]) -> Model:
    known = Model.__struct_fields__
    for key in keys:
        if key not in known:
            raise ConfigError(f"a model has no key {shown(key)}; {suggest(key, known)}")
    if missing := [key for key in _REQUIRED if key not in keys]:
        raise ConfigError(f"lacks {', '.join(missing)}; a model needs {', '.join(_REQUIRED)}")

    def number(key: str, default: int = 0, *, least: int = 1, most: int = _MAX_WIDTH) -> int:
        with option(key):
            return whole_number(keys.get(key, default), least, most)

    def flag(key: str, *, default: bool) -> bool:
        with option(key):
            return parse_flag(keys.get(key, default))

    layers = number("layers", most=MAX_LAYERS)
    hidden = number("hidden")
    heads = number("heads")
    if hidden % heads and "head_size" not in keys:
        raise ConfigError(f"{heads} heads do not divide hidden, which is {hidden}; give head_size")
    kv_heads = number("kv_heads", heads, most=heads)
    if heads % kv_heads:
        raise ConfigError(f"kv_heads: {kv_heads} does not divide the {heads} heads; use a number that does")
    head_size = number("head_size", hidden // heads)
    ffn = number("ffn")
    experts = number("experts", least=0)
    for needed, others in (
        ("experts", ("top_k", "expert_ffn", "shared_ffn", "dense_layers")),
        ("kv_rank", ("q_rank", "rope_size")),
    ):
        if not keys.get(needed) and (stray := [key for key in others if keys.get(key)]):
            raise ConfigError(f"{stray[0]}: has no meaning without {needed}; give that, or leave it out")
    return Model(
        name=" ".join(str(keys.get("name", "model")).split())[:_LONGEST_NAME],
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=number("value_size", head_size),
        ffn=ffn,
        vocab=number("vocab"),
        gated=flag("gated", default=True),
        tied=flag("tied", default=False),
        experts=experts,
        top_k=number("top_k", min(2, experts), most=experts) if experts else 0,
        expert_ffn=number("expert_ffn", ffn) if experts else 0,
        shared_ffn=number("shared_ffn", least=0),
        dense_layers=number("dense_layers", least=0, most=layers - 1),
        q_rank=number("q_rank", least=0),
        kv_rank=number("kv_rank", least=0),
        rope_size=number("rope_size", least=0),
        seq=number("seq", _USUAL_SEQ, most=MAX_SEQ),
        end_layers=number("end_layers", least=0, most=MAX_END_LAYERS),
    )
