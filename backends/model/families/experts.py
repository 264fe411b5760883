"""Readers of the fields that mixtures of experts share."""

from dataclasses import replace
from typing import Literal

from ...checkpoint import Fields
from ..layers import DenseMlp, MlpNames, RouterSpec, SparseMlp
from ..operands import Routing
from .common import layer_count, read_activation, read_mlp

_COUNTS = ("num_local_experts", "n_routed_experts", "moe_num_experts", "num_experts")


def read_router(config: Fields, *, normalise: bool, per_token_field: str = "num_experts_per_tok") -> RouterSpec:
    """One that takes the highest logits, and shares by their softmax."""
    count = config.count(next((name for name in _COUNTS if name in config), _COUNTS[-1]))
    if (per_token := config.count(per_token_field)) > count:
        raise config.error(per_token_field, f"exceeds the {count} experts")
    routing = Routing(experts=count, per_token=per_token, normalise=normalise)
    return RouterSpec(hidden_size=config.count("hidden_size"), routing=routing)


def read_grouped_router(config: Fields) -> RouterSpec:
    """One that looks only in the best groups of experts, and scales the shares."""
    router = read_router(config, normalise=config.flag("norm_topk_prob", True))
    routing, groups, kept = router.routing, config.count("n_group", 1), config.count("topk_group", 1)
    size = routing.experts // groups
    if routing.experts % groups or (kept < groups and size < 2):
        raise config.error("n_group", f"is {groups}, which does not part {routing.experts} experts in twos or more")
    if kept > groups or kept * size < routing.per_token:
        raise config.error("topk_group", f"is {kept}, of {groups} groups of {size}, for {routing.per_token} experts")
    if kept < groups:
        routing = replace(routing, groups=groups, kept_groups=kept)
    return replace(router, routing=routing, scale=config.number("routed_scaling_factor", 1))


def read_biased_router(config: Fields, name: str = "mlp.gate") -> RouterSpec:
    """DeepSeek V3's, which many have taken up: groups, sigmoid scores, and a bias that evens out the load."""
    for field, usual in {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}.items():
        if (value := config.get(field, str, usual)) != usual:
            raise config.error(field, f"is {value!r}; supported: {usual}")
    router = read_grouped_router(config)
    routing = replace(router.routing, scores="sigmoid")
    return replace(
        router, routing=routing, name=name, selection_bias=f"{name}.e_score_correction_bias", in_float32=True
    )


def read_experts(config: Fields, router: RouterSpec, size_field: str = "moe_intermediate_size") -> SparseMlp:
    """A mixture of experts, each with as many features as `size_field` says."""
    return SparseMlp(
        hidden_size=router.hidden_size,
        intermediate_size=config.count(size_field),
        activation=read_activation(config, "hidden_act"),
        router=router,
    )


def with_shared(config: Fields, mlp: SparseMlp, count_field: str) -> SparseMlp:
    """Adds as many shared experts as that field says, each of a routed one's size."""
    if not config.get(count_field, int, 0):
        return mlp
    shared = DenseMlp(
        hidden_size=mlp.hidden_size,
        intermediate_size=mlp.intermediate_size * config.count(count_field),
        activation=mlp.activation,
        names=MlpNames("mlp.shared_experts"),
    )
    return replace(mlp, shared=shared)


def read_sparse_after_dense(config: Fields, router: RouterSpec) -> list[DenseMlp | SparseMlp]:
    """Each layer's MLP as DeepSeek lays them out: a few dense ones, and then routed experts beside shared ones."""
    count = layer_count(config)
    if config.count("moe_layer_freq", 1) != 1:
        raise config.error("moe_layer_freq", "is not supported unless it is 1")
    usual = ["dense" if index < config.get("first_k_dense_replace", int, 0) else "sparse" for index in range(count)]
    kinds = config.get("mlp_layer_types", list[Literal["dense", "sparse"]], usual)
    if len(kinds) != count:
        raise config.error("mlp_layer_types", f"has {len(kinds)} entries for {count} layers")
    sparse = with_shared(config.with_defaults(n_shared_experts=1), read_experts(config, router), "n_shared_experts")
    return [read_mlp(config) if kind == "dense" else sparse for kind in kinds]
