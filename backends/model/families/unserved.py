"""Families that are known, and need a building block that the shared model lacks."""

from ...checkpoint import Fields

_INDEXER = "a sparse indexer"
_HYPER = "hyper-connections"
_KDA = "Kimi delta attention (KDA)"
_NGRAMS = "n-gram embeddings"

_MISSING = {
    "deepseek_v32": (_INDEXER,),
    "deepseek_v4": (_INDEXER, _HYPER, "compressed KV"),
    "glm_moe_dsa": (_INDEXER,),
    "glm5_next": (_INDEXER, _HYPER, _KDA),
    "qwen4": (_INDEXER, _HYPER),
    "qwen4_moe": (_INDEXER, _HYPER, _NGRAMS),
    "qwen4_exp": (_INDEXER, _HYPER, _NGRAMS),
    "minimax_m3": (_INDEXER,),
    "mistral_large4": (_INDEXER,),
    "hy_v4": (_INDEXER, _HYPER),
    "kimi_linear": (_KDA,),
    "kimi_k3": (_KDA, "attention residuals"),
    "bailing_hybrid": (_KDA,),
}


def refuse_unserved(config: Fields) -> None:
    family = config.get("model_type", str)
    if missing := _MISSING.get(family.removesuffix("_text").removesuffix("_vl")):
        raise config.error("model_type", f"is {family!r}, which needs what slotserve lacks: {', '.join(missing)}")
