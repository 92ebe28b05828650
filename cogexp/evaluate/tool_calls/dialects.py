"""Calls that a template writes as something other than one JSON object.

A reader takes the text between a call's tags, and the tools' schemas. It gives the name and the
arguments of each call there, or raises ValueError.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Pairs = list[tuple[str, Any]]
Schemas = dict[str, dict[str, Any]]  # the JSON schema of each tool's arguments, by its name

_GEMMA_PART = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<"]+)(?=:)', re.DOTALL)


def _matched(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match
    raise ValueError("it is not in the template's form")


def _untyped(whole: str, pair: str) -> Callable[[str, Schemas], Pairs]:
    """For forms that write text without quotes, so that only the schema tells "7" from 7."""

    def read(body: str, schemas: Schemas) -> Pairs:
        name, rest = _matched(whole, body).groups()
        _matched(r"\s*", re.sub(pair, "", rest, flags=re.DOTALL))
        declared = schemas.get(name, {}).get("properties", {})
        found = re.findall(pair, rest, re.DOTALL)
        return [(name, {key: _typed(text, declared.get(key)) for key, text in found})]

    return read


def _typed(text: str, schema: Any) -> Any:
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        with suppress(ValueError):  # then it is text after all
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _mistral(body: str, _: Schemas) -> Pairs:
    name, arguments = _matched(r"(.+?)\[ARGS\](.*)", body).groups()
    return [(name, json.loads(arguments))]


def _gemma(body: str, _: Schemas) -> Pairs:
    """JSON with bare keys, and a token in place of quotes."""
    name, arguments = _matched(r"call:([^{]+)(\{.*\})", body).groups()
    return [(name, json.loads(_GEMMA_PART.sub(lambda m: json.dumps(m[2] or m[1]), arguments)))]


def _python(body: str, _: Schemas) -> Pairs:
    """Calls with keyword arguments, in a list or on a line each. Nothing is run."""
    try:
        statements = ast.parse(body).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is not Python's syntax") from error
    nodes = [getattr(statement, "value", None) for statement in statements]
    if len(nodes) == 1 and isinstance(nodes[0], ast.List):
        nodes = list(nodes[0].elts)
    calls: Pairs = []
    for node in nodes:
        if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
            raise ValueError("it is not a call with named arguments")
        calls.append((ast.unparse(node.func), {k.arg: _value(k.value) for k in node.keywords}))
    return calls


def _value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.UnaryOp | ast.Constant | ast.Name):
        value = json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
        if isinstance(value, str | int | float | None):
            return value
    raise ValueError("an argument is not a plain value")


# Each one's opening tag, closing tag and reader.
DIALECTS: dict[str, tuple[str, str, Callable[[str, Schemas], Pairs]]] = {
    "qwen_xml": (
        "<tool_call>",
        "</tool_call>",
        _untyped(
            r"<function=([^>]+)>(.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
        ),
    ),
    "glm": (
        "<tool_call>",
        "</tool_call>",
        _untyped(r"([^<\s]+)(.*)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "mistral": ("[TOOL_CALLS]", "", _mistral),
    "gemma4": ("<|tool_call>", "<tool_call|>", _gemma),
    "lfm2": ("<|tool_call_start|>", "<|tool_call_end|>", _python),
    "olmo3": ("<function_calls>", "</function_calls>", _python),
}
