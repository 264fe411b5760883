"""A container's own arguments and variables, run on loopback. Only addresses, sizes and the model are changed."""

from contextlib import ExitStack

from tests.deploy.fleet import AUTHORIZED, background, get, samples, wait_until
from tests.support.http import CHAT, COMPLETIONS, HI, connect
from tests.support.plain import save_plain
from tests.support.ports import free_port
from tests.support.processes import COMMAND

SMALL = {"SLOTSERVE_BACKEND": "cpu", "SLOTSERVE_THREADS": 1, "SLOTSERVE_KV_CACHE_TOKENS": 16384}

# Each of these brings metrics of its own.
FEATURES = {
    "SLOTSERVE_TARGET_ITL_MS": 50,
    "SLOTSERVE_KV_OFFLOADING_SIZE": 0.01,
    "SLOTSERVE_KV_TRANSFER_SECRET": "sixteen-or-more-letters",
}


class Programs(ExitStack):
    """Like pods, workers have one port and an address each."""

    def __init__(self, folder):
        super().__init__()
        self.model, self.worker_port = save_plain(folder, max_position_embeddings=16384), free_port()

    def worker(self, address, arguments, env):
        env = {**env, **SMALL, "SLOTSERVE_MODEL": self.model}
        env = {name: str(value).replace("//*:", f"//{address}:") for name, value in env.items()}
        return self._start(address, self.worker_port, arguments, env)

    def relay(self, arguments, env):
        return self._start("127.0.0.1", free_port(), arguments, env)

    def with_every_metric(self):
        """A worker and its relay."""
        worker = self.worker("127.0.0.1", ["serve"], FEATURES)
        return worker, self.relay(["relay", worker.url], {})

    def _start(self, address, port, arguments, env):
        env = {**env, "SLOTSERVE_HOST": address, "SLOTSERVE_PORT": port}
        program = self.enter_context(background(*COMMAND, *arguments, env=env))
        program.url = f"http://{address}:{port}"

        def ready():
            assert program.process.poll() is None, program.log
            return get(f"{program.url}/health")[0] == 200

        wait_until(ready, explain=lambda: program.log)
        assert "is not a setting" not in program.log
        return program


def total(program, metric):
    return sum(one.value for one in samples(program.url) if one.name == metric)


async def check_every_route_needs_and_takes_the_key(url, model):
    bodies = {
        CHAT: {"messages": HI, "max_tokens": 2},
        COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        "/v1/messages": {"messages": HI, "max_tokens": 2},
    }
    async with connect(url) as api:
        for path, body in bodies.items():
            await api.post(path, model=model, status=401, **body)
            assert (await api.post(path, model=model, headers=AUTHORIZED, **body))["usage"]


async def check_the_prompt_is_computed_by_prefill_alone(url, model, prefill, decode):
    """Both workers must be fresh."""
    async with connect(url) as api:
        body = {"model": model, "prompt": list(range(10, 210)), "max_tokens": 8, "ignore_eos": True}
        await api.post(COMPLETIONS, headers=AUTHORIZED, **body)
    assert total(decode, "vllm:external_prefix_cache_hits_total") >= 200 - 16
    assert [total(worker, "vllm:generation_tokens_total") for worker in (prefill, decode)] == [1, 8]
