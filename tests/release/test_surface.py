"""All that was released still works. `recorded` comes from running commit b58db88; record.py says how to renew it."""

import jsonschema
import pytest

from . import exchanges, flags, names
from .facts import broken, of_schema, recorded


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return exchanges.observe(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("part", ["requests", "replies", "metrics"])
def test_the_running_server_keeps_its(observed, part):
    assert broken(recorded(part), observed[part]) == []


def test_each_flag_and_variable_sets_what_it_did():
    assert broken(recorded("flags"), flags.flags()) == []


def test_the_public_python_names_keep_their_fields_and_signatures():
    assert broken(recorded("python"), names.python_names()) == []


def test_each_backend_keeps_its_name_and_options():
    assert broken(recorded("options"), names.backend_options()) == []


def test_the_chart_keeps_its_values():
    assert broken(recorded("chart"), names.chart_values()) == []
    defaults = names.chart_examples()["values.yaml"]
    for values in recorded("chart_examples").values():
        jsonschema.validate(defaults | values, names.chart_schema())


def test_every_released_flag_has_a_sample():
    for command, samples in flags.SAMPLES.items():
        listed = {flag.removeprefix("--").removeprefix("no-") for flag in recorded("flags")[f"{command} --help"]}
        assert listed == samples.keys()


def test_every_released_route_and_field_is_sent():
    sent = {"GET /openapi.json ", "GET /metrics "}
    streamed = [(path, {**body, "stream": True}) for path, body in exchanges.GENERATING.values()]
    for path, body in [*streamed, *exchanges.OTHERS.values(), *exchanges.EMBEDDING.values()]:
        route = f"GET {path} ".replace("/late", "/{name}") if body is None else f"POST {path} "
        sent |= {route, *(f"{route}.{field}" for field in body or ())}
    for name in recorded("requests"):
        method, path, field = name.split(" ")
        shares_a_body = path.endswith(("/render", "/count_tokens"))
        if not field or (field[1:].isidentifier() and not shares_a_body):
            assert f"{method} {path} {field}" in sent


def _body(*required, **fields):
    return {"type": "object", "properties": {"a": {"enum": ["x"]}, **fields}, "required": list(required)}


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        (_body("a", b={"type": "string"}), []),
        (_body(), []),
        (_body("a", a={"type": "string"}), []),
        ({"anyOf": [_body("a"), _body("b")]}, []),
        (_body("a", "b"), ["body: now needs b"]),
        (_body("a", a={"enum": ["y"]}), ['body.a: lost "x"']),
        ({"type": "object"}, ["body.a: is gone"]),
    ],
)
def test_adding_passes_and_taking_away_fails(changed, problems):
    assert broken(of_schema(_body("a"), "body", {}), of_schema(changed, "body", {})) == problems
