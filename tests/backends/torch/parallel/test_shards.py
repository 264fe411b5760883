"""Every family, cut every way. The ranks are threads here, because a process takes seconds to import torch."""

import gc
import queue
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.model.families import read_architecture
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.parallel.layout import Layout
from slotserve.backends.torch.parallel.loader import ShardLoader
from slotserve.backends.torch.parallel.stage import Stage
from tests.backends.torch.helpers import load_decoder
from tests.support.checkpoints import FAMILIES, oracle_logprobs

LENGTH = 64


class ThreadCollectives:
    def __init__(self, layout, mail):
        self.layout, self.mail = layout, mail

    def exchange(self, tensors):
        """With as many neighbouring ranks as there are tensors, one for each."""
        rank = self.layout.rank
        first = rank - rank % len(tensors)
        for peer, tensor in enumerate(tensors, first):
            self.mail[rank, peer].put(tensor)
        return [self.mail[peer, rank].get(timeout=60) for peer in range(first, first + len(tensors))]

    def all_reduce(self, tensor):
        return sum(self.exchange([tensor] * self.layout.tp_size))

    def all_gather(self, tensor):
        return torch.cat(self.exchange([tensor] * self.layout.tp_size), dim=1)

    def gather_queries(self, queries):
        return torch.cat(self.exchange([queries] * self.layout.dcp_size), dim=1)

    def exchange_parts(self, parts):
        return torch.stack(self.exchange(parts))

    def circulate(self, tensor):
        self.send(tensor)
        return types.SimpleNamespace(result=lambda: self.recv(torch.empty_like(tensor)))

    def send(self, tensor):
        self.mail[self.layout.rank, (self.layout.rank + self.layout.tp_size) % self.layout.world_size].put(tensor)

    def recv(self, into):
        sender = (self.layout.rank - self.layout.tp_size) % self.layout.world_size
        return into.copy_(self.mail[sender, self.layout.rank].get(timeout=60))


def ops():
    return TorchOps(torch.device("cpu"), "float32")


def load_shards(folder, tp_size, pp_size, whole_experts=False):
    return load_layout(folder, Layout(tp_size, pp_size, whole_experts), read_architecture(folder), LENGTH)


def load_layout(folder, layout, model, length):
    layout.check(model)
    ranks = range(layout.world_size)
    mail = {(sender, receiver): queue.SimpleQueue() for sender in ranks for receiver in ranks}
    collectives = [ThreadCollectives(replace(layout, rank=rank), mail) for rank in ranks]
    with open_weights(folder) as weights:
        return [Stage(model, ShardLoader(weights, ops(), length, model.windows, each)) for each in collectives]


def assert_agrees(folder, oracle, tp_size, pp_size, whole_experts=False):
    shards = load_shards(folder, tp_size, pp_size, whole_experts)
    batch = trial_batch([(0, LENGTH)], TorchOps.block_size, len(shards[0].windows))
    batch.tokens[:] = [0, 202, 101, 102, *np.random.default_rng(0).integers(203, size=LENGTH - 4)]

    def run(shard):
        shard.allocate([int(batch.block_tables.max()) + 1] * len(shard.block_bytes))
        return shard.head(shard.forward(shard.ops.prepare(batch), {}))

    with ThreadPoolExecutor(len(shards)) as pool:
        logits, *_ = pool.map(run, shards)
    np.testing.assert_allclose(logits.log_softmax(1), oracle_logprobs(oracle, batch.tokens.tolist()), atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tp_size", "staged"), [(2, True), (6, False)], ids=["two wide and staged", "KV heads shared"])
def test_every_family(checkpoint, family, tp_size, staged):
    folder, oracle = checkpoint(family)
    if staged and getattr(oracle.config, "num_kv_shared_layers", 0):
        with pytest.raises(StartupError, match=r"--pipeline-parallel-size does not apply .* a shared KV cache"):
            load_shards(folder, tp_size, oracle.config.num_hidden_layers)
        staged = False
    assert_agrees(folder, oracle, tp_size, oracle.config.num_hidden_layers if staged else 1)


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 3), (6, 1)])
def test_whole_experts(checkpoint, tp_size, pp_size):
    assert_agrees(*checkpoint("qwen3_moe"), tp_size, pp_size, whole_experts=True)


def test_a_checkpoint_in_bfloat16_and_many_files(checkpoint):
    assert_agrees(*checkpoint("glm4", dtype="bfloat16", shard="40KB"), 2, 2)


def tensor_bytes(root):
    """Of all the storage that `root` keeps alive, so a view of a whole matrix counts in full."""
    seen, storages, pending = set(), {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (type, types.ModuleType, threading.Thread)):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            pending += (item.__closure__ or ()) if isinstance(item, types.FunctionType) else gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize(
    ("family", "tp_size", "pp_size", "whole_experts"),
    [
        ("llama", 2, 1, False),
        ("phi3", 2, 1, False),
        ("llama", 1, 2, False),
        ("qwen3", 2, 2, False),
        ("qwen3_moe", 2, 1, False),
        ("qwen3_moe", 2, 1, True),
    ],
)
def test_a_rank_holds_only_its_share_of_the_weights(checkpoint, family, tp_size, pp_size, whole_experts):
    folder, oracle = checkpoint(family)
    whole = load_decoder(folder, ops(), LENGTH)
    total = sum(weight.nbytes for weight in oracle.parameters())
    ends = sum(weight.nbytes for name, weight in oracle.named_parameters() if ".layers." not in name)
    assert tensor_bytes(whole) == pytest.approx(total, rel=0.03)
    for shard in load_shards(folder, tp_size, pp_size, whole_experts):
        share = ((total - ends) / pp_size + (0 if shard.layout.pp_rank else ends)) / tp_size
        # Every rank has the norms, the routers and the rotary table, which in so small a model are a few percent.
        assert share <= tensor_bytes(shard) <= share * 1.08
        assert sum(shard.block_bytes) == sum(whole.block_bytes) / (tp_size * pp_size)
