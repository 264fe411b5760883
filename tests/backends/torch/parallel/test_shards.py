"""Every family, cut every way. The ranks are threads here, because a process takes seconds to import torch."""

import gc
import queue
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import torch

from slotserve.backends.checkpoint import open_weights
from slotserve.backends.model import Decoder
from slotserve.backends.model.families import read_architecture
from slotserve.backends.runtime.selfcheck import trial_batch
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.parallel import shard as shard_module
from slotserve.backends.torch.parallel.layout import Layout
from slotserve.backends.torch.parallel.messages import Load
from tests.support.checkpoints import FAMILIES, oracle_logprobs

LENGTH = 64


class ThreadCollectives:
    def __init__(self, layout, mail):
        self.layout, self.mail = layout, mail

    def exchange(self, tensor):
        layout = self.layout
        stage = range(layout.rank - layout.column, layout.rank - layout.column + layout.width)
        for peer in stage:
            self.mail[layout.rank, peer].put(tensor)
        return [self.mail[peer, layout.rank].get(timeout=60) for peer in stage]

    def summed(self, tensor):
        return sum(self.exchange(tensor))

    def side_by_side(self, tensor):
        return torch.cat(self.exchange(tensor), dim=1)

    def pass_on(self, tensor):
        self.mail[self.layout.rank, (self.layout.rank + self.layout.width) % self.layout.ranks].put(tensor)

    def receive(self, into):
        sender = (self.layout.rank - self.layout.width) % self.layout.ranks
        return into.copy_(self.mail[sender, self.layout.rank].get(timeout=60))


def ops():
    return TorchOps(torch.device("cpu"), "float32")


def load_shards(folder, width, stages, whole_experts=False):
    order = msgspec.msgpack.encode(Load(read_architecture(folder), LENGTH))
    model = msgspec.msgpack.decode(order, type=Load).model  # as a follower gets it
    Layout(width, stages, whole_experts).check(model)
    with open_weights(folder) as weights:
        layouts = [Layout(width, stages, whole_experts, rank) for rank in range(width * stages)]
        return [shard_module.Shard(model, weights, ops(), LENGTH, layout) for layout in layouts]


def assert_agrees(monkeypatch, folder, oracle, width, stages, whole_experts=False):
    ranks = range(width * stages)
    mail = {(sender, receiver): queue.SimpleQueue() for sender in ranks for receiver in ranks}
    monkeypatch.setattr(shard_module, "Collectives", lambda layout: ThreadCollectives(layout, mail))
    shards = load_shards(folder, width, stages, whole_experts)
    batch = trial_batch([(0, LENGTH)], TorchOps.block_size, len(shards[0].windows))
    batch.tokens[:] = [0, 202, 101, 102, *np.random.default_rng(0).integers(203, size=LENGTH - 4)]

    def run(shard):
        shard.allocate(int(batch.block_tables.max()) + 1)
        return shard.logits(shard.forward(shard.ops.prepare(batch)))

    with ThreadPoolExecutor(len(shards)) as pool:
        logits, *_ = pool.map(run, shards)
    np.testing.assert_allclose(logits.log_softmax(1), oracle_logprobs(oracle, batch.tokens.tolist()), atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("width", "staged"), [(2, True), (6, False)], ids=["two wide and staged", "KV heads shared"])
def test_every_family(checkpoint, monkeypatch, family, width, staged):
    folder, oracle = checkpoint(family)
    assert_agrees(monkeypatch, folder, oracle, width, oracle.config.num_hidden_layers if staged else 1)


@pytest.mark.parametrize(("width", "stages"), [(2, 3), (6, 1)])
def test_whole_experts(checkpoint, monkeypatch, width, stages):
    assert_agrees(monkeypatch, *checkpoint("qwen3_moe"), width, stages, whole_experts=True)


def test_a_checkpoint_in_bfloat16_and_many_files(checkpoint, monkeypatch):
    assert_agrees(monkeypatch, *checkpoint("glm4", dtype="bfloat16", shard="40KB"), 2, 2)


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
    ("family", "width", "stages", "whole_experts"),
    [
        ("llama", 2, 1, False),
        ("phi3", 2, 1, False),
        ("llama", 1, 2, False),
        ("qwen3", 2, 2, False),
        ("qwen3_moe", 2, 1, False),
        ("qwen3_moe", 2, 1, True),
    ],
)
def test_a_rank_holds_only_its_share_of_the_weights(checkpoint, family, width, stages, whole_experts):
    folder, oracle = checkpoint(family)
    with open_weights(folder) as weights:
        whole = Decoder(read_architecture(folder), weights, ops(), LENGTH)
    total = sum(weight.nbytes for weight in oracle.parameters())
    ends = sum(weight.nbytes for name, weight in oracle.named_parameters() if ".layers." not in name)
    assert tensor_bytes(whole) == pytest.approx(total, rel=0.03)
    for shard in load_shards(folder, width, stages, whole_experts):
        share = ((total - ends) / stages + (0 if shard.layout.stage else ends)) / width
        # Every rank has the norms, the routers and the rotary table, which in so small a model are a few percent.
        assert share <= tensor_bytes(shard) <= share * 1.08
        assert shard.block_bytes == whole.block_bytes / (width * stages)
