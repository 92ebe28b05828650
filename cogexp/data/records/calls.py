"""Tools and calls of them, from any service's spelling or an MCP server's into OpenAI's."""

import json
import re
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError
from cogexp.data.examples import Record
from cogexp.data.read.rows import BadRow, as_text, first_of, is_blank, parse_json, structured

_GROUPS = ("functionDeclarations", "function_declarations", "tools")  # Gemini's and Bedrock's
_CAPITAL_TYPES = ("OBJECT", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "ARRAY")
_PYTHON_TYPES = {
    **{name.lower(): name.lower() for name in _CAPITAL_TYPES},
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def read_tools(tools: Any) -> list[Record]:
    if not tools:
        return []
    if isinstance(tools, list):
        return [read for tool in tools for read in read_tools(tool)]
    if isinstance(tools, dict) and "name" not in tools and (group := first_of(tools, *_GROUPS)):
        return read_tools(group)
    return [_read_tool(tools)]


def _named_function(value: Any, what: str) -> tuple[str, Record]:
    value = structured(value, what)
    function = (
        (first_of(value, "function", "toolSpec") or value) if isinstance(value, dict) else None
    )
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(function, dict) or not isinstance(name, str) or not name.strip():
        raise BadRow(f'a {what} has no "name"', "Add it")
    return as_text(name), function


def read_call(call: Any) -> Record:
    name, function = _named_function(call, "tool call")
    arguments = first_of(function, "arguments", "parameters", "args", "input")
    arguments = {} if is_blank(arguments) else structured(arguments, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {name} are not a JSON object")
    given = first_of(call, "call_id", "id", "toolUseId") if isinstance(call, dict) else None
    label = {"id": as_text(given)} if given else {}
    function = {"name": name, "arguments": as_text(arguments)}
    return {**label, "type": "function", "function": function}


def _read_tool(tool: Any) -> Record:
    name, given = _named_function(tool, "tool")
    function: Record = {"name": name}
    if not is_blank(given.get("description")):
        function["description"] = as_text(given["description"])
    parameters = first_of(
        given, "parameters", "input_schema", "inputSchema", "parametersJsonSchema"
    )
    if isinstance(parameters, dict) and list(parameters) == ["json"]:  # Bedrock's wrapper
        parameters = parameters["json"]
    if not is_blank(parameters):
        function["parameters"] = _lower_types(
            json.loads(as_text(structured(parameters, "parameters")))
        )
        if not isinstance(function["parameters"], dict):
            raise BadRow(f"the parameters of {name} are not a JSON schema")
        function["parameters"] = _as_schema(function["parameters"])
    return {"type": "function", "function": function}


def _as_schema(parameters: Record) -> Record:
    """xLAM and Needle list the parameters bare, each with a type such as "List[int], optional"."""
    given = {name: {"type": x} if isinstance(x, str) else x for name, x in parameters.items()}
    is_bare = all(isinstance(x, dict) and isinstance(x.get("type"), str) for x in given.values())
    if not given or not is_bare or parameters.get("type") in ("object", "dict") or "$ref" in given:
        return parameters
    properties, required = {}, []
    for name, spec in given.items():
        kind, inner, *_ = [
            *map(_PYTHON_TYPES.get, re.findall(r"\w+", spec["type"].lower())),
            None,
            None,
        ]
        details = {key: x for key, x in spec.items() if key not in ("type", "required")}
        items: Record = {"items": {"type": inner}} if kind == "array" and inner else {}
        properties[name] = ({"type": kind} if kind else {}) | items | details
        has_default = "optional" in spec["type"].lower() or "default" in spec
        if spec.get("required", isinstance(parameters[name], dict) and not has_default):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _lower_types(schema: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if not isinstance(schema, dict):
        return [_lower_types(item) for item in schema] if isinstance(schema, list) else schema
    return {
        key: value.lower() if key == "type" and value in _CAPITAL_TYPES else _lower_types(value)
        for key, value in schema.items()
    }


def read_tool_list(path: str) -> list[Record]:
    """The tools in OpenAI's shape."""
    try:
        data = Path(path).expanduser().read_bytes()
        listing = parse_json(data.decode("utf-16" if b"\0" in data[:4] else "utf-8-sig"))
        for wrapper in ("result", "tools"):
            listing = listing.get(wrapper, listing) if isinstance(listing, dict) else listing
        if tools := read_tools(listing):
            return tools
    except OSError as error:
        raise DataError(f"data.tools={path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(f"data.tools={path} is not UTF-8 text. Save it as that.") from error
    except BadRow as error:
        raise DataError(f"data.tools={path}: {error}. {error.remedy}.") from error
    raise DataError(f"data.tools={path} lists no tools.")
