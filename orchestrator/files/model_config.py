"""A Hugging Face `config.json`, as the keys of a model of the `llm` workload."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import real_number, whole_number
from fabriclab.orchestrator.files.text import read_text

_MAX_BYTES = 4 * 2**20
_MAX_NUMBER = 2**24
_CONFIG = "config.json"
# Our keys, each with its names in the families of models. The first that a file has counts.
_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_size": ("qk_nope_head_dim", "head_dim", "kv_channels"),
    "value_size": ("v_head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_ffn": ("shared_expert_intermediate_size",),
    "dense_layers": ("first_k_dense_replace",),
    "q_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rope_size": ("qk_rope_head_dim",),
}
_REQUIRED = ("layers", "hidden", "heads", "vocab")
_OF_EXPERTS = ("top_k", "expert_ffn", "shared_ffn", "dense_layers")
# Keys that give a model layers of another kind, unless they have these values.
_ONLY_AS = {
    "is_encoder_decoder": False,
    "moe_layer_freq": 1,
    "decoder_sparse_step": 1,
    "interleave_moe_layer_step": 1,
    "mlp_only_layers": [],
    "attn_layer_period": 1,
    "full_attention_interval": 1,
    "hybrid_override_pattern": None,
    "linear_attn_config": None,
    "ffn_config": None,
}
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "activation")
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu")
# These families have a gate, though their activation's name does not show it.
_GATED_FAMILIES = ("gemma", "chatglm", "llama", "mistral", "mixtral", "qwen", "deepseek")
# These tie their embeddings unless the file says otherwise.
_TIED_FAMILIES = ("gpt2", "gpt_bigcode", "opt", "bloom", "mpt", "gemma", "falcon", "cohere", "starcoder2")


def names_a_config(model: object) -> bool:
    """Whether the parameter `model` is a path. No bundled model has a name like one."""
    if isinstance(model, os.PathLike):
        return True
    return isinstance(model, str) and (model.strip().lower().endswith(".json") or "/" in model)


def read_model_config(path: Path) -> dict[str, Any]:
    """The path may also be that of the model's folder."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long.
        path /= _CONFIG
    text = read_text(path, _MAX_BYTES)
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{error.lineno}: is not JSON: {error.msg}; use the model's {_CONFIG}"
        ) from None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise ConfigError(f"{path}:1: expected keys and values; use the model's {_CONFIG}")
    # A model that also sees pictures keeps its language model apart.
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    return _Config(path, text, config).as_model()


class _Config:
    def __init__(self, path: Path, text: str, keys: dict[str, Any]) -> None:
        self._path = path
        self._text = text
        self._keys = {key: value for key, value in keys.items() if value is not None}

    def _error(self, key: str, problem: object) -> ConfigError:
        found = re.search(f'"{key}"', self._text)
        line = self._text.count("\n", 0, found.start()) + 1 if found else 1
        return ConfigError(f"{self._path}:{line}: {key}: {problem}")

    def _number(self, key: str) -> int:
        try:
            return whole_number(self._keys[key], 0, _MAX_NUMBER)
        except ConfigError as error:
            raise self._error(key, error) from None

    def as_model(self) -> dict[str, Any]:
        keys = self._keys
        for key, usual in _ONLY_AS.items():
            if keys.get(key, usual) != usual and not self._is_plain_mpt(key):
                raise self._error(key, "such layers are not modelled; give the nearest shape as a mapping")
        model: dict[str, Any] = {}
        for ours, names in _NAMES.items():
            if given := [name for name in names if name in keys]:
                model[ours] = self._number(given[0])
            elif ours in _REQUIRED:
                raise self._error(names[0], f"is missing; use the {_CONFIG} of a language model")
        if "ffn" not in model:
            model["ffn"] = self._usual_ffn(model["hidden"])
        if keys.get("multi_query") and not keys.get("new_decoder_architecture"):
            model["kv_heads"] = 1
        if "n_shared_experts" in keys:
            model["shared_ffn"] = self._number("n_shared_experts") * model.get("expert_ffn", model["ffn"])
        if not model.get("experts"):
            model = {key: value for key, value in model.items() if key not in _OF_EXPERTS}
        family = str(keys.get("model_type", "")).lower()
        activations = [str(keys.get(key)).lower() for key in _ACTIVATIONS]
        has_gate = any(each in _GATED_ACTIVATIONS for each in activations)
        return {
            "name": self._path.resolve().parent.name if self._path.name == _CONFIG else self._path.stem,
            **model,
            "gated": has_gate or family.startswith(_GATED_FAMILIES),
            "tied": keys.get("tie_word_embeddings", family.startswith(_TIED_FAMILIES)),
        }

    def _is_plain_mpt(self, key: str) -> bool:
        """MPT has this key for its ordinary feed-forward network too."""
        value = self._keys[key]
        return key == "ffn_config" and isinstance(value, dict) and value.get("ffn_type") == "mptmlp"

    def _usual_ffn(self, hidden: int) -> int:
        """Families that give no width have four times the hidden size, or a ratio of their own."""
        try:
            return round(hidden * real_number(self._keys.get("expansion_ratio", 4), 0, 1024))
        except ConfigError as error:
            raise self._error("expansion_ratio", error) from None
