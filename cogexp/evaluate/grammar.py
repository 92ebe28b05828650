"""llama.cpp grammars (GBNF) for a set of labels, and for the values of a JSON schema.

It holds a reply to types, enums, required and known keys, and the lengths of lists. Bounds on
numbers and patterns on strings are not held. The bindings have a converter too, but theirs lets
raw newlines into strings, takes an empty schema for an object, and does not escape backslashes.
"""

import json
from collections.abc import Iterable
from typing import Any

_JSON = r"""
gap ::= " "?
comma ::= "," gap pad
integer ::= "-"? ("0" | [1-9] [0-9]{0,18})
number ::= integer ("." [0-9]{1,18})? ([eE] [-+]? [0-9]{1,2})?
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (pad value (comma value)* pad)? "]"
object ::= "{" (pad string ":" gap value (comma string ":" gap value)* pad)? "}"
value ::= object | array | string | number | boolean | null
"""
ANY_ORDER = "x-any-order"  # in a schema of ours: the keys of this object have no fixed order
_TYPES = ("integer", "number", "string", "boolean", "null", "array", "object")
_MOST_COUNTED = 64  # llama.cpp spells out each repetition, so larger counts are not held


def choice_grammar(choices: Iterable[str]) -> str:
    """One of these texts, and nothing else."""
    return f"root ::= {' | '.join(map(literal, choices))}\n"


def json_grammar(schema: dict[str, Any], spread: bool) -> str:
    """`spread` allows JSON that is indented over several lines."""
    rules = Rules()
    return rules.grammar(rules.of(schema), spread)


class Rules:
    def __init__(self) -> None:
        self._bodies: list[str] = []
        self._root: Any = {}
        self._references: dict[str, str] = {}

    def add(self, body: str) -> str:
        self._bodies.append(body)
        return f"r{len(self._bodies) - 1}"

    def grammar(self, root: str, spread: bool = False) -> str:
        own = "".join(f"r{index} ::= {body}\n" for index, body in enumerate(self._bodies))
        pad = r'("\n" [ \t]{0,40})?' if spread else '""'
        return f"root ::= {root}\n{own}pad ::= {pad}{_JSON}"

    def of(self, schema: dict[str, Any]) -> str:
        self._root, self._references = schema, {}
        return self._rule(schema)

    def _rule(self, schema: Any) -> str:
        """The name of a rule for the values of a schema."""
        if not isinstance(schema, dict):
            return "value"
        if isinstance(schema.get("$ref"), str):
            return self._reference(schema["$ref"])
        if "const" in schema or schema.get("enum"):
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return self.add(" | ".join(map(constant, values)))
        kind = schema.get("type", "object" if "properties" in schema else None)
        if isinstance(kind, list) and kind:
            return self.add(" | ".join(self._rule({**schema, "type": item}) for item in kind))
        if kind == "object" and isinstance(schema.get("properties"), dict):
            return self._object(schema)
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]:
            return self.add(" | ".join(map(self._rule, options)))
        if kind == "array":
            return self._array(schema)
        return str(kind) if kind in _TYPES else "value"

    def _reference(self, pointer: str) -> str:
        if pointer not in self._references:
            target = self._root if pointer.startswith("#") else None
            for part in pointer.split("/")[1:]:
                target = target.get(part) if isinstance(target, dict) else None
            index = len(self._bodies)
            self._references[pointer] = self.add("")  # named first, since it may refer to itself
            self._bodies[index] = self._rule(target)
        return self._references[pointer]

    def _array(self, schema: dict[str, Any]) -> str:
        item = self._rule(schema.get("items"))
        least = min(schema.get("minItems", 0), _MOST_COUNTED)
        most = schema.get("maxItems", _MOST_COUNTED + 1)
        if most == 0:
            return self.add('"[]"')
        counts = f"{max(least - 1, 0)},{max(most, least) - 1 if most <= _MOST_COUNTED else ''}"
        return self.add(
            f'"[" (pad {item} (comma {item}){{{counts}}} pad){"" if least else "?"} "]"'
        )

    def _object(self, schema: dict[str, Any]) -> str:
        """Keys come in the schema's order, and optional ones may be left out."""
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        if not schema["properties"] and schema.get("additionalProperties"):
            return "object"
        if schema.get(ANY_ORDER):
            pairs = (f"{key_rule(k)} {self._rule(v)}" for k, v in schema["properties"].items())
            pair, most = self.add(" | ".join(pairs)), min(len(schema["properties"]), _MOST_COUNTED)
            return self.add(f'"{{" (pad {pair} (comma {pair}){{0,{most - 1}}} pad)? "}}"')
        # From the last key back: what may come when no key has been written, and when one has.
        first = later = '""'
        for key, inner in reversed(schema["properties"].items()):
            pair = f"{key_rule(key)} {self._rule(inner)}"
            first = self.add(f"{pair} {later}" + ("" if key in required else f" | {first}"))
            later = self.add(f"(comma {pair}){'' if key in required else '?'} {later}")
        return self.add(f'"{{" pad {first} pad "}}"')


def key_rule(name: str) -> str:
    return f'{constant(name)} ":" gap'


def constant(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def literal(text: str) -> str:
    plain = (c if c >= " " and c not in '"\\' else f"\\x{ord(c):02x}" for c in text)
    return f'"{"".join(plain)}"'
