"""Every option of the router and of the experts, against a loop that follows their definitions in float64."""

import numpy as np

from slotserve.backends.model import ClampedSwiglu, ExpertWeights, Routing

EXPERTS, HIDDEN, INNER = 12, 48, 32
ROUTERS = {  # the rule, and whether there is a bias and there are scales
    "softmax": ({"normalise": False}, False, False),
    "softmax, biased": ({"normalise": True}, True, False),
    "softmax in groups, scaled": ({"normalise": False, "groups": 4, "kept_groups": 2}, False, True),
    "sigmoid": ({"normalise": False, "scores": "sigmoid"}, False, False),
    "sigmoid with everything": ({"normalise": True, "scores": "sigmoid", "groups": 3, "kept_groups": 2}, True, True),
}
MLPS = {  # the activation, and whether there are biases
    "silu, biased": ("silu", True),
    "clamped": (ClampedSwiglu(limit=0.8, alpha=1.702), True),
    "ungated": ("squared_relu", False),
    "ungated, biased": ("squared_relu", True),
}
CASES = list(zip(ROUTERS, [*MLPS, "clamped"], strict=True))


class Mixture:
    def __init__(self, router, mlp, held=range(EXPERTS), tokens=9):
        rng = np.random.default_rng(0)

        def random(*shape, scale=1.0):  # exact in float16, so that no backend's choice differs by rounding
            return (rng.standard_normal(shape) * scale).astype(np.float16).astype(np.float32)

        rule, biased, scaled = ROUTERS[router]
        self.routing = Routing(experts=EXPERTS, per_token=3, **rule)
        self.bias = random(EXPERTS, scale=0.2) - 1 if biased else None  # negative, so a group's zero would win
        self.scales = random(EXPERTS) if scaled else None
        self.activation, has_biases = MLPS[mlp]
        outputs = INNER if self.activation == "squared_relu" else 2 * INNER
        matrices = random(len(held), outputs, HIDDEN, scale=0.15), random(len(held), HIDDEN, INNER, scale=0.1)
        biases = (random(len(held), outputs, scale=0.4), random(len(held), HIDDEN)) if has_biases else ()
        self.weights = ExpertWeights(*matrices, held, biases)
        self.hidden, self.logits = random(tokens, HIDDEN), random(tokens, EXPERTS)

    def build(self, ops, experts=None):
        route = ops.router(self.routing, self.bias, self.scales)
        experts = experts or ops.experts(self.weights, self.activation)
        return lambda hidden, logits: experts(hidden, route(logits))

    def assert_eager(self, ops, experts=None, tolerance=1e-4):
        result = self.build(ops, experts)(ops.weight(self.hidden), ops.weight(self.logits))
        self.assert_result(ops.to_host(result), tolerance)

    def assert_result(self, result, tolerance=1e-4):
        expected = np.zeros(self.hidden.shape)
        for total, hidden, logits in zip(expected, self.hidden, self.logits.astype(np.float64), strict=True):
            for expert, share in self._shares(logits).items():
                if expert in self.weights.held:
                    total += share * self._mlp(self.weights.held.index(expert), hidden.astype(np.float64))
        np.testing.assert_allclose(result, expected, atol=tolerance, rtol=0)

    def _shares(self, logits):
        routing = self.routing
        scores = 1 / (1 + np.exp(-logits)) if routing.scores == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
        ranks = scores if self.bias is None else scores + self.bias
        groups = sorted(
            np.split(np.arange(EXPERTS), routing.groups), key=lambda group: -np.sort(ranks[group])[-2:].sum()
        )
        chosen = sorted(np.concatenate(groups[: routing.kept_groups]), key=lambda each: -ranks[each])[:3]
        shares = scores / scores[chosen].sum() if routing.normalise else scores
        return {each: shares[each] * (1 if self.scales is None else self.scales[each]) for each in map(int, chosen)}

    def _mlp(self, index, hidden):
        first, second = (stack[index] for stack in self.weights.biases) if self.weights.biases else (0, 0)
        features = self.weights.gate_up[index] @ hidden + first
        gate, up = features[:INNER], features[INNER:]
        if self.activation == "squared_relu":
            inner = np.maximum(features, 0) ** 2
        elif self.activation == "silu":
            inner = gate / (1 + np.exp(-gate)) * up
        else:
            limit, alpha = self.activation
            gate = np.minimum(gate, limit)
            inner = gate / (1 + np.exp(-alpha * gate)) * (np.clip(up, -limit, limit) + 1)
        return self.weights.down[index] @ inner + second
