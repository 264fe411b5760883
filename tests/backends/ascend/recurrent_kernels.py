"""CPU kernels for the gated delta rule's operators, a token at a time.

The vendor warns that a decay below exp(-1) may overflow in the chunked one. Real models have far stronger ones, and
vLLM Ascend passes them as they are, so they are computed here. A test plants the overflow.
"""

import torch

from .kernels import dense, integers, need

BFLOAT16 = [torch.bfloat16]


def checked_lengths(query, key, value, state, beta, g, lengths, most_heads, largest):
    dense(query, key, value, dims=3, dtypes=BFLOAT16)
    dense(state, dims=4, dtypes=BFLOAT16)
    dense(beta, dims=2, dtypes=BFLOAT16)
    dense(g, dims=2, dtypes=[torch.float32])
    (tokens, key_heads, key_size), (_, heads, value_size) = key.shape, value.shape
    need(query.shape == key.shape and beta.shape == g.shape == value.shape[:2] == (tokens, heads), "shapes that agree")
    need(state.shape[1:] == (heads, value_size, key_size), "states of [heads, value size, key size]")
    need(heads % key_heads == 0 and heads <= most_heads, f"up to {most_heads} heads, in whole groups")
    need(max(key_size, value_size) <= largest, f"head sizes of up to {largest}")
    lengths = integers(lengths, dims=1)
    need(lengths.min() >= 1 and lengths.sum() == tokens, "each sequence's own length")
    return lengths.tolist()


def advance(state, query, key, value, beta, g, scale):
    """One token's output, and the float32 state after it."""
    query, key = (each.float().repeat_interleave(len(value) // len(each), 0) for each in (query, key))
    state = state.float() * g.exp()[:, None, None]
    missing = value.float() - torch.einsum("hvk,hk->hv", state, key)
    state = state + torch.einsum("h,hv,hk->hvk", beta.float(), missing, key)
    return torch.einsum("hvk,hk->hv", state, query * scale).bfloat16(), state


def npu_recurrent_gated_delta_rule(query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g):
    lengths = checked_lengths(query, key, value, state, beta, g, actual_seq_lengths, 256, 512)
    indices = integers(ssm_state_indices, dims=1)
    need(max(lengths) <= 8, "at most 8 tokens in a sequence")
    need(len(query) == len(indices) <= len(state), "an index and a state for each token")
    need(indices.min() >= 0 and indices.max() < len(state), "indices within the states")
    outputs = torch.empty_like(value)
    for tokens in torch.arange(len(query)).split(lengths):
        current = state[indices[tokens[0]]]
        for token in tokens.tolist():
            outputs[token], current = advance(current, *(each[token] for each in (query, key, value, beta, g)), scale)
            state[indices[token]] = current.bfloat16()
    return outputs


def npu_chunk_gated_delta_rule(query, key, value, *, beta, initial_state, actual_seq_lengths, scale, g):
    lengths = checked_lengths(query, key, value, initial_state, beta, g, actual_seq_lengths, 64, 128)
    need(len(lengths) == len(initial_state), "a state for each sequence")
    need(max(each.float().norm(dim=2).max() for each in (query, key)) < 1.01, "normalised queries and keys")
    need(g.max() <= 0 <= beta.min() and beta.max() <= 1, "decays and strengths between 0 and 1")
    outputs, final = torch.empty_like(value), []
    for current, tokens in zip(initial_state, torch.arange(len(query)).split(lengths), strict=True):
        for token in tokens.tolist():
            outputs[token], current = advance(current, *(each[token] for each in (query, key, value, beta, g)), scale)
        final.append(current.bfloat16())
    return outputs, torch.stack(final)
