"""KV events: a subscriber's picture equals the cache's. tests/deploy has the real router."""

import asyncio
import random
import socket
import sys
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import zmq
import zmq.asyncio

from slotserve.backends import StartupError
from slotserve.backends.batch import ImageSpan
from slotserve.backends.trtllm import TrtllmBackend
from slotserve.sampling import SamplingParams
from slotserve.server import ModelSettings, Server, ServeSettings
from slotserve.server.engine import Job, states
from slotserve.server.engine.host_cache import HostCache
from slotserve.server.engine.job import BASE_MODEL, Adapter
from slotserve.server.kv_events import publisher, wire
from slotserve.server.kv_events.reporter import Reporter
from slotserve.server.kv_events.tree import PrefixTree
from tests.server.engine.test_properties import pause, random_job
from tests.support.engines import complete, cpu, running_engine
from tests.support.http import COMPLETIONS, serving, until
from tests.support.ledger import VOCABULARY, expected_output
from tests.support.moving import moving_ledger
from tests.support.plain import save_plain_adapter
from tests.support.tiers import Picture, random_ledger

ON = {"enable_kv_cache_events": True, "endpoint": "tcp://127.0.0.1:*"}
ADAPTERS = {"tuned": Adapter(1, b"tuned")}


class Follower:
    """An engine's events, without the sockets."""

    def __init__(self, engine, host, size):
        self.picture = Picture()
        self.tree = PrefixTree(engine, host)
        self.reporter = Reporter(self.tree, engine.limits.block_size, size)
        self.reporter.start_over(ADAPTERS)

    def read_one(self):
        self.picture.apply(wire.encode(self.reporter.take_events()))

    def read_all(self):
        while self.tree.has_changes.is_set():
            self.read_one()
        return self.picture.held


def expected_picture(engine, host, jobs, size):
    """Worked out afresh from the pools: each block on the way to a point that all of them have."""
    limits = engine.limits
    pools = list(enumerate(engine.scheduler.cache.observers.pools))
    unwindowed = [pools[number] for number, group in enumerate(limits.cache_groups) if not group.window]
    held = set()
    for job in jobs:
        tokens = [*job.prompt, *expected_output(job.prompt, job.params)]
        with engine.prefix(Job([*tokens, 0], SamplingParams(), adapter=job.adapter)) as prefix:
            digests = prefix.digests[: len(tokens) // limits.block_size]
        ends = [
            count
            for count, digest in enumerate(digests, 1)
            if all(pool.find(digest) >= 0 or (host and host.has(number, digest)) for number, pool in pools)
        ]
        name = None if job.adapter is BASE_MODEL else "tuned"
        for index, digest in enumerate(digests[: max(ends, default=0)]):
            media = {
                "GPU": all(pool.find(digest) >= 0 for _, pool in unwindowed),
                "CPU": host and any(host.has(number, digest) for number, _ in unwindowed),
            }
            for end in range(index * limits.block_size + size, (index + 1) * limits.block_size + 1, size):
                held |= {(medium, name, tuple(tokens[:end])) for medium, has in media.items() if has}
    return held


async def run_scenario(seed):
    rng = random.Random(seed)
    backend = random_ledger(rng)
    context = backend.limits.max_model_len
    size = rng.choice([1, 2])
    stems = [rng.choices(range(VOCABULARY), k=context) for _ in range(3)]
    jobs = [
        replace(
            random_job(rng, stems, context, number),
            adapter=rng.choice([BASE_MODEL, BASE_MODEL, ADAPTERS["tuned"]]),
            cache_salt=rng.choice(["", "", "", "", "secret"]),
        )
        for number in range(6)
    ]
    media = []
    async with running_engine(backend) as engine:
        host = HostCache(engine, backend, rng.choice([3000, 10000, 10**6])) if seed % 2 else None
        follower = Follower(engine, host, size)
        follower.reporter._at_once = rng.choice([1, 3, 128])
        for _ in range(6):
            tasks = [asyncio.create_task(complete(engine, job)) for job in rng.choices(jobs, k=rng.randint(1, 3))]
            while not all(task.done() for task in tasks):
                await pause(rng.randrange(1, 40))
                if rng.random() < 0.02:
                    follower.reporter.start_over(ADAPTERS)
                follower.read_one()
            await asyncio.gather(*tasks)
            assert follower.read_all() == expected_picture(engine, host, jobs, size)
            media += [medium for medium, *_ in follower.picture.held]
        if host:
            await host.close()
    return media


async def test_a_subscribers_picture_equals_the_caches(monkeypatch):
    monkeypatch.setattr(states, "_BEFORE_END", (6, 1))  # at the scale of these prompts
    monkeypatch.setattr(states, "_LEAST_GAIN", 2)
    media = [medium for seed in range(40) for medium in await run_scenario(seed)]
    assert min(media.count("GPU"), media.count("CPU")) > 500


async def test_only_the_text_before_an_image_is_told():
    async with running_engine(moving_ledger()) as engine:
        follower = Follower(engine, None, 4)
        image = ImageSpan(10, (2, 2), b"pixels", np.zeros((1, 4, 1), np.float32))
        await complete(engine, Job([1] * 30, SamplingParams(max_tokens=8, seed=0), images=[image]))
        assert follower.read_all() == {("GPU", None, (1,) * 4), ("GPU", None, (1,) * 8)}


async def test_with_no_observer_the_pools_record_nothing():
    async with running_engine(moving_ledger(blocks=4)) as engine:
        for token in range(3):
            await complete(engine, Job([token] * 15, SamplingParams(max_tokens=1, seed=0)))
        assert [pool.evictions for pool in engine.scheduler.cache.pools] == [None]


@pytest.fixture(autouse=True)
def _start_over_at_once(monkeypatch):
    monkeypatch.setattr(publisher, "_START_OVER_SECONDS", 0.01)


@contextmanager
def zmq_socket(kind):
    with zmq.asyncio.Context() as context, context.socket(kind) as opened:
        opened.linger = 0
        yield opened


@asynccontextmanager
async def subscribed(subscriber, topic=b""):
    picture = Picture()

    async def follow():
        last = None
        while True:
            heard, number, payload = await subscriber.recv_multipart()
            number = int.from_bytes(number, "big")
            assert (heard, last in (None, number - 1)) == (topic, True)
            last = number
            if picture.clears or b"AllBlocksCleared" in payload:
                picture.apply(payload)

    subscriber.subscribe(topic)
    task = asyncio.create_task(follow())
    try:
        yield picture
    finally:
        if not task.cancel():
            task.result()


async def get(api, path, status=200):
    async with api.session.get(path) as response:
        assert response.status == status
        return await response.json()


async def source_of(api):
    return (await get(api, "/kv_event_sources"))["0"]


def prompt_of(seed, length=100):
    return random.Random(seed).choices(range(10, 900), k=length)


async def test_a_late_subscriber_is_told_the_whole_cache_and_then_its_changes(plain_model):
    config = ON | {"topic": "kv@pod@tiny"}
    async with serving(plain_model, kv_events_config=config, kv_cache_tokens=128, kv_offloading_size=0.01) as api:
        await api.post(COMPLETIONS, prompt=prompt_of(0), max_tokens=1)
        with zmq_socket(zmq.SUB) as subscriber:
            subscriber.connect((await source_of(api))["endpoint"])
            async with subscribed(subscriber, b"kv@pod@tiny") as picture:
                await until(lambda: picture.reach(prompt_of(0)) == 96)
                await api.post(COMPLETIONS, prompt=prompt_of(1), max_tokens=1)
                await until(lambda: picture.reach(prompt_of(1)) == 96)
                assert (picture.reach(prompt_of(0)), picture.reach(prompt_of(0), "CPU")) == (0, 96)
                assert len(picture.held) == 12  # in blocks of 16, though the backend's have 32


async def test_another_hosts_endpoint_is_called_and_an_adapter_goes_with_its_blocks(plain_model, tmp_path):
    save_plain_adapter(tmp_path / "tuned", plain_model)
    with zmq_socket(zmq.SUB) as subscriber:
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")
        config = ON | {"endpoint": f"tcp://localhost:{port}"}
        async with (
            subscribed(subscriber) as picture,
            serving(plain_model, kv_events_config=config, lora_dir=tmp_path) as api,
        ):
            assert await get(api, "/kv_event_sources") == {}
            await api.session.post("/v1/load_lora_adapter", json={"lora_name": "tuned", "lora_path": "tuned"})
            await api.post(COMPLETIONS, prompt=prompt_of(0), max_tokens=1)
            await api.post(COMPLETIONS, prompt=prompt_of(1), max_tokens=1, model="tuned")
            await until(lambda: picture.reach(prompt_of(1), name="tuned") == 96)
            assert picture.reach(prompt_of(1)) == 0
            await api.session.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"})
            await until(lambda: {name for _, name, _ in picture.held} == {None})
            assert picture.reach(prompt_of(0)) == 96


async def replayed(endpoint, first):
    with zmq_socket(zmq.DEALER) as dealer:
        dealer.connect(endpoint)
        await dealer.send_multipart([b"not", b"a", b"request"])
        await dealer.send_multipart([b"", first.to_bytes(8, "big")])
        messages = {}
        while (frames := await asyncio.wait_for(dealer.recv_multipart(), 20)) != [b"", b"", b"\xff" * 8, b""]:
            messages[int.from_bytes(frames[2], "big")] = frames[3]
        return messages


async def test_replay_gives_the_recent_messages_and_asking_for_older_ones_starts_over(plain_model):
    config = ON | {"replay_endpoint": "tcp://127.0.0.1:*", "buffer_steps": 4}
    async with serving(plain_model, kv_events_config=config) as api:
        endpoint = (await source_of(api))["replay_endpoint"]
        for seed in range(6):
            await api.post(COMPLETIONS, prompt=prompt_of(seed), max_tokens=1)
        recent = await replayed(endpoint, 0)
        assert list(recent) == list(range(min(recent), min(recent) + 4))
        assert min(recent) > 0
        await until(lambda: api.server.state.kv_events._number == max(recent) + 3)
        picture = Picture()
        for payload in (await replayed(endpoint, max(recent) + 1)).values():
            picture.apply(payload)
        assert [picture.reach(prompt_of(seed)) for seed in range(6)] == [96] * 6


async def test_a_subscriber_that_never_reads_loses_messages_and_holds_up_nothing(plain_model, tmp_path_factory):
    config = ON | {"endpoint": f"ipc://{tmp_path_factory.mktemp('ipc')}/e", "hwm": 2}
    async with serving(plain_model, kv_events_config=config) as api:
        events = api.server.state.kv_events
        with zmq_socket(zmq.SUB) as subscriber:
            subscriber.rcvhwm = 1
            subscriber.subscribe(b"")
            subscriber.connect(events.endpoint)
            await asyncio.wait_for(subscriber.recv_multipart(), 20)
            big = wire.BlockRemoved([2**60] * 10**4, "GPU")
            for _ in range(100):
                await asyncio.wait_for(events._send([big]), 20)
            await api.post(COMPLETIONS, prompt=prompt_of(0), max_tokens=1)
            heard = 0
            while await subscriber.poll(100):
                heard += bool(await subscriber.recv_multipart())
            assert heard < 50


@pytest.mark.parametrize(
    ("isa", "given", "told"), [("auto", {}, 16), ("numpy", {}, 16), ("auto", {"block_size": 8}, 8)]
)
async def test_a_router_finds_the_events_without_a_key(plain_model, isa, given, told):
    settings = {"kv_events_config": ON | given, "api_key": "key", "served_model_name": "tiny"}
    async with serving(plain_model, cpu(isa=isa), **settings) as api:
        assert await get(api, "/get_server_info") == {"model_id": "tiny", "kv_block_size": told}
        assert (await source_of(api))["endpoint"].startswith("tcp://127.0.0.1:")


async def test_by_default_events_stay_on_the_servers_own_address(plain_model, monkeypatch):
    monkeypatch.setattr(publisher, "_PORT", "*")
    async with serving(plain_model, host="localhost", kv_events_config={"enable_kv_cache_events": True}) as api:
        assert (await source_of(api))["endpoint"].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("config", [None, {"enable_kv_cache_events": False, "topic": "t"}, ON | {"publisher": "null"}])
async def test_events_can_be_off(plain_model, config):
    async with serving(plain_model, kv_events_config=config) as api:
        assert "--kv-events-config" in (await get(api, "/get_server_info", 404))["error"]["message"]


async def test_of_several_models_the_first_with_a_prefix_cache_is_told_of(plain_model):
    common = {"model": str(plain_model), "backend": "cpu", "kv_cache_tokens": 256}
    first = ServeSettings(**common, port=0, kv_events_config=ON, enable_prefix_caching=False)
    async with Server(first, more_models=[ModelSettings(**common, served_model_name=name) for name in "ab"]) as server:
        assert server.state.kv_events.model_name == "a"


async def refusal(model, backend=None, **settings):
    with pytest.raises(StartupError, match="--kv-events-config") as raised:
        async with serving(model, backend, **settings):
            pass
    return str(raised.value)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (ON | {"topics": "x"}, "topics"),
        (ON | {"publisher": "kafka"}, "publisher"),
        (ON | {"hwm": 0}, "hwm"),
        (ON | {"topic": "\ud800"}, "surrogate"),
        (ON | {"endpoint": "inproc://x"}, "endpoint"),
        (ON | {"replay_endpoint": "tcp://127.0.0.1:70000"}, "replay_endpoint"),
        ({"topic": "t"}, "enable_kv_cache_events"),
    ],
)
async def test_a_bad_field_is_refused_by_name_before_the_model_is_looked_for(config, named):
    assert named in await refusal("./absent", kv_events_config=config)


async def test_what_cannot_be_published_is_refused(plain_model, monkeypatch):
    assert "trtllm" in (await refusal("./absent", TrtllmBackend(), kv_events_config=ON)).lower()
    assert "prefix cache" in await refusal("./absent", kv_events_config=ON, enable_prefix_caching=False)
    assert "must divide" in await refusal(plain_model, kv_events_config=ON | {"block_size": 24})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert "in use" in await refusal("./absent", kv_events_config=ON | {"endpoint": endpoint})
    monkeypatch.setitem(sys.modules, publisher.__name__, None)
    assert "slotserve[kv-events]" in await refusal("./absent", kv_events_config=ON)
