"""Every field of every route, as large as a body allows. Its cost is counted, not timed."""

import io

import pytest
from msgspec import inspect

from benchmarks import big_bodies
from slotserve.server import ServeSettings
from slotserve.server.api.app import ROUTES
from slotserve.server.service import preparation
from tests.support.http import serving
from tests.support.plain import save_plain
from tests.support.work import Meter, small_windows

PATHS = [route.path for route in ROUTES if route.body]
# The others take the same bodies, through the same code, and only stop sooner.
DISTINCT_PATHS = [path for path in PATHS if not path.endswith(("/render", "/count_tokens"))]
LARGEST = ServeSettings().max_body_bytes
CONTEXT = 1024


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture
def tokenized(monkeypatch):
    """The size of each window that is tokenized. They are made small, as is the limit of /tokenize, to save time."""
    monkeypatch.setattr(preparation, "MAX_TOKENIZED", CONTEXT)
    return small_windows(monkeypatch)


def server_for(path, model):
    return serving(
        model,
        task="embed" if path in ("/v1/embeddings", "/v1/rerank", "/v1/score") else "generate",
        lora_dir=model,
        threads=1,
    )


async def send(api, meter, case, size):
    body = case.body(size)
    meter.reset()
    async with api.session.post(case.path, data=io.BytesIO(body)) as response:
        reply = await response.read()
    assert response.status in (200, 400, 404), (str(case), reply[:300])
    assert response.status == 200 or len(reply) < 5000, f"{case}: an error quotes the request"
    return response.status, len(body), len(reply)


def unbounded(kind, path):
    if isinstance(kind, inspect.StrType | inspect.ListType | inspect.DictType) and kind.max_length is None:
        yield path
    for field in getattr(kind, "fields", ()):
        yield from unbounded(field.type, f"{path}.{field.name}")
    inner = [getattr(kind, name) for name in ("item_type", "key_type", "value_type") if hasattr(kind, name)]
    for member in [*getattr(kind, "types", ()), *inner]:
        yield from unbounded(member, path)


def test_every_string_list_and_object_has_a_limit_in_its_type():
    assert [at for route in ROUTES if route.body for at in unbounded(inspect.type_info(route.body), route.path)] == []
    assert list(unbounded(inspect.type_info(list[str] | None), "x")) == ["x", "x"]


def test_every_case_can_be_made():
    assert all(case.body(8192).startswith(b"{") for case in big_bodies.cases())


@pytest.mark.parametrize(
    ("path", "stride"),
    [*((path, 31) for path in PATHS), *(pytest.param(path, 1, marks=pytest.mark.slow) for path in DISTINCT_PATHS)],
)
async def test_a_field_is_refused_first_or_costs_no_more_than_its_size(model, tokenized, path, stride):
    cases = [case for case in big_bodies.cases(seed=stride) if case.path == path and not case.shape.is_counted]
    with Meter() as meter:
        async with server_for(path, model) as api:
            for case in cases[::stride]:
                tokenized.clear()
                status, sent, received = await send(api, meter, case, LARGEST)
                if case.shape.limit is not None and case.shape.limit < sent / 400:
                    assert (status, meter.calls["to_request"], meter.calls["generate"]) == (400, 0, 0), str(case)
                # The loop's share: a fixed part, the socket, the reply's bytes, and each choice.
                assert meter.lines_on_the_loop < 5000 + sent / 100 + received + 1000 * meter.calls["read"], str(case)
                assert meter.lines_off_the_loop < 50_000 + 10 * sent, str(case)
                # Tokenizing ends soon after the context, but for typed markers, which have a limit of their own.
                assert sum(tokenized) <= max(sent * (status == 200), 2**21), str(case)


@pytest.mark.slow
@pytest.mark.parametrize("path", DISTINCT_PATHS)
async def test_four_times_the_items_cost_about_four_times_as_much(model, tokenized, path):
    cases = [case for case in big_bodies.cases() if case.path == path and case.shape.is_counted]
    with Meter() as meter:
        async with server_for(path, model) as api:
            for case in cases:
                costs = []
                for items in (60, 240):
                    with meter.counting_bytes():
                        await send(api, meter, case, 2048 * items)
                    costs.append((meter.lines, meter.allocated))
                (few_lines, few_bytes), (lines, allocated) = costs
                assert lines < 5 * few_lines, (str(case), costs)
                assert allocated < 5 * few_bytes + 2**20, (str(case), costs)
