"""A release's surface is recorded as facts about each named thing, so that adding passes and taking away fails."""

import json
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"
NEEDS = "needs "  # a demand on the caller: it may go, and no new one may come
# The keys of a reply on whose very values clients act.
_CONSTANTS = {"object", "type", "role", "status", "finish_reason", "stop_reason", "param", "code", "system_fingerprint"}


def recorded(part):
    return json.loads((RECORDED / f"{part}.json").read_text())


def broken(released, current):
    """What `current` no longer keeps of `released`, a line each."""
    lines = []
    for name, facts in released.items():
        if name not in current:
            lines.append(f"{name}: is gone")
            continue
        now = current[name]
        lines += [f"{name}: lost {fact}" for fact in facts if not _holds(fact, now)]
        lines += [f"{name}: now {fact}" for fact in now if fact not in facts and fact.startswith(NEEDS)]
    return lines


def _holds(fact, now):
    wider = "string" if fact.startswith('"') else "number" if fact == "integer" else fact
    return fact.startswith(NEEDS) or fact in now or wider in now


def of_schema(schema, name, root):
    """The types, choices and required fields of a JSON schema, by path. `root` is what its references point into."""
    facts = {}

    def visit(node, path):
        """Gives the fields that any object must have here, or None if this is no object."""
        here = facts.setdefault(path, set())
        kinds = node.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        here.update(map(json.dumps, node["enum"]) if "enum" in node else kinds)
        for field, child in node.get("properties", {}).items():
            describe(child, f"{path}.{field}")
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if node.get(keyword) and isinstance(node[keyword], dict):
                describe(node[keyword], path + suffix)

        parts = [*node.get("allOf", ()), *([_target(node["$ref"], root)] if "$ref" in node else [])]
        required = visit_each(parts, path)
        if alternatives := visit_each([*node.get("anyOf", ()), *node.get("oneOf", ())], path):
            required.append(set.intersection(*alternatives))
        if "object" in kinds or "required" in node:
            required.append(set(node.get("required", ())))
        return set.union(*required) if required else None

    def visit_each(nodes, path):
        return [fields for node in nodes if (fields := visit(node, path)) is not None]

    def describe(node, path):
        required = visit(node, path) or ()
        facts[path].update(NEEDS + field for field in required)

    describe(schema, name)
    return facts


def _target(reference, root):
    for key in reference.split("/")[1:]:
        root = root[key]
    return root


def of_value(value, path=""):
    """The shape of a JSON value: the path and type of each leaf."""
    if isinstance(value, list):
        return {fact for item in value for fact in of_value(item, f"{path}[]")} or {path}
    if isinstance(value, dict):
        keyed_by_token = path.endswith(".logprobs.top_logprobs[]")
        children = [of_value(child, f"{path}.{'*' if keyed_by_token else key}") for key, child in value.items()]
        return set().union(*children) or {path}
    return {f"{path}={value}" if path.rpartition(".")[2] in _CONSTANTS else f"{path}:{type(value).__name__}"}
