"""The little of JSON Schema that it takes to write a call's arguments without quotes."""

from typing import Any

from cake.text.chat import Json

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def properties(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def variants(schema: Any, root: Json) -> list[Json]:
    """Alternatives that each have one `type` or none, with references and unions opened."""
    found, pending, seen = list[Json](), [schema], set[str]()
    while pending:
        item = pending.pop()
        if not isinstance(item, dict):
            found.append({})
        elif isinstance(reference := item.get("$ref"), str):
            pending += [] if reference in seen else [_referred(reference, root)]
            seen.add(reference)
        elif isinstance(options := item.get("anyOf") or item.get("oneOf"), list):
            pending += options
        elif "const" in item or isinstance(item.get("enum"), list):
            values = [item["const"]] if "const" in item else item["enum"]
            found += [{"const": v, "type": _TYPES.get(type(v), "object")} for v in values]
        elif isinstance(types := item.get("type"), list):
            found += [item | {"type": name} for name in types[:7]]  # there are no more
        else:
            found.append(item)
    return found


def _referred(reference: str, root: Json) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
