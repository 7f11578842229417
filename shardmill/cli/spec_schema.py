"""The spec as a JSON Schema, for editors. It is derived from the models, short forms and all."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import PydanticOmit

from shardmill.schemas.spec.model import FormatOptions, Section, Spec, as_list
from shardmill.sources.registry import FORMATS
from shardmill.transforms.step import Step
from shardmill.transforms.steps import SPELLINGS, STEPS

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_REFERENCE = r":\w+$"
_NULL = {"type": "null"}
_NAME = {"type": ["string", "integer"]}
# What the fields' own validators accept, besides the fields' types.
_ALSO: dict[str, list[dict[str, Any]]] = {
    "_name": [{"type": "integer"}],
    "_any_case": [{"enum": ["GZIP", "NONE", "None", None]}],
    "_one_split": [{"type": "string"}],
    "_keep_their_names": [_NAME, {"type": "array", "items": _NAME}],
    "_minus_one_is_unknown": [
        {"type": ["integer", "array"], "items": {"type": ["integer", "null"]}}
    ],
}


def spec_schema() -> dict[str, Any]:
    models = [(model, "validation") for model in (Spec, *STEPS.values())]
    refs, schema = models_json_schema(models, schema_generator=_Generator)  # type: ignore[arg-type]
    arguments = {name: refs[step, "validation"] for name, step in STEPS.items()}
    arguments |= {spelling: arguments[name] for spelling, name in SPELLINGS.items()}
    one_step = _map(arguments) | {"minProperties": 1, "maxProperties": 1}
    one_step["patternProperties"] = {_REFERENCE: {}}
    bare = {"enum": list(arguments)}, {"type": "string", "pattern": _REFERENCE}
    definitions = schema["$defs"] | {"Step": _either(*bare, one_step)}
    steps, names = _either(_some({"$ref": "#/$defs/Step"}), _NULL), _some(_NAME)
    long_form = {"from": names, "from_transformed": names, "compute": arguments["compute"]}
    chain = _either(steps, _map(long_form | {"steps": steps}))
    spec = definitions.pop("Spec")
    spec["properties"]["transforms"] = {"type": "object", "additionalProperties": chain}
    # A section whose entries are all commented out is no section.
    spec["properties"] = {
        key: _either(value, {"enum": [None, False]}) for key, value in spec["properties"].items()
    }
    head = {"$schema": GenerateJsonSchema.schema_dialect}
    return head | _with_sorted_unions(spec | {"title": "Shardmill spec", "$defs": definitions})


def _with_sorted_unions(node: Any, key: str = "") -> Any:
    """Sorts the members of unions and enums, whose order otherwise depends on import order."""
    if isinstance(node, list):
        members = list(map(_with_sorted_unions, node))
        return sorted(members, key=json.dumps) if key in ("anyOf", "enum") else members
    return (
        {k: _with_sorted_unions(v, k) for k, v in node.items()} if isinstance(node, dict) else node
    )


def _either(*options: dict[str, Any]) -> dict[str, Any]:
    flat = [
        o
        for option in options
        for o in (option["anyOf"] if list(option) == ["anyOf"] else [option])
    ]
    return {"anyOf": [option for at, option in enumerate(flat) if option not in flat[:at]]}


def _some(item: dict[str, Any]) -> dict[str, Any]:
    return _either(item, {"type": "array", "items": item})


def _map(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        has_default = isinstance(schema.get("default"), bool | int | float | str)
        return (
            super().default_schema(schema) if has_default else self.generate_inner(schema["schema"])
        )

    def callable_schema(self, schema: Any) -> dict[str, Any]:
        raise PydanticOmit  # Only a spec that is a dict can hold a function.

    def int_schema(self, schema: Any) -> dict[str, Any]:
        return _either(super().int_schema(schema), _VARIABLE)

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return _either(super().float_schema(schema), _VARIABLE)

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        found = super().dict_schema(schema)
        return {key: value for key, value in found.items() if key != "propertyNames"}

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        found, function = super().function_before_schema(schema), schema["function"]["function"]
        if function is as_list:
            lists = [option for option in found.get("anyOf", [found]) if "items" in option]
            return _either(found, *(option["items"] for option in lists))
        more = _ALSO.get(getattr(function, "__name__", ""))
        return _either(found, *more) if more else found

    def model_schema(self, schema: Any) -> dict[str, Any]:
        found, model = super().model_schema(schema), schema["cls"]
        if not issubclass(model, Section) or model is Spec:
            return found
        if issubclass(model, FormatOptions):
            for kind in dict.fromkeys(format_.options for format_ in FORMATS.values()):
                own = kind.model_json_schema(schema_generator=_Generator)["properties"]
                found["properties"] = found["properties"] | own
            found["additionalProperties"] = False
            # `aligned` stands in for `path`.
            found["required"] = [key for key in found.get("required", []) if key != "path"]
        if model.__name__ == "Source":
            files = found["properties"]["path"]["additionalProperties"]
            found["properties"]["path"] = _either(
                found["properties"]["path"], _some({"type": "string"})
            )
            return _either(found, _some(files)["anyOf"][1], {"type": "string"})
        short = _short_forms(model, found["properties"])
        return _either(found, *short) if short else found


def _short_forms(model: type[Section], properties: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas of a section's short forms, found by calling its `expand` on test values."""
    if issubclass(model, Step) and "expand" in vars(model):
        # A main argument that is itself a map can't be told from a map of arguments.
        is_map = model.expand({"a key": 0}) != {"a key": 0}
        return [{} if is_map else {"not": {"type": "object"}}]
    bare = "a bare value"
    expanded = model.expand(bare)
    keys = [key for key, value in expanded.items() if value is bare] if expanded is not bare else []
    flags = [{"const": value} for value in (True, None) if model.expand(value) == {}]
    return [*(properties[key] for key in keys), *flags]
