"""A grammar that allows only calls that fit the tools' schemas."""

from cogexp.evaluate.grammar import Rules, constant, key_rule, literal
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.evaluate.tool_calls.dialects import Schemas


def call_grammar(schemas: Schemas, form: CallFormat, optional: bool, several: bool) -> str:
    """`optional` allows plain text instead of a call, and `several` more calls than one."""
    rules = Rules()
    choices = [
        f"{literal('{')} {key_rule(form.name_key)} {constant(name)} comma "
        f"{key_rule(form.arguments_key)} {rules.of({'type': 'object', **schema})} {literal('}')}"
        for name, schema in schemas.items()
    ]
    body = rules.add(" | ".join(choices))
    if form.listed:
        body = rules.add(f'"[" {body} {f"(comma {body})*" if several else ""} "]"')
    opening = literal(form.opening + form.padding)
    closing = literal(form.padding + form.closing if form.closing else "")
    block = rules.add(f"{opening} {body} {closing}")
    root = f'{block} ("\\n" {block})*' if several and not form.listed else block
    if optional:
        # Text must not hold what starts a call, or it would let a malformed call through.
        banned = "".join(f"\\U{ord(mark):08x}" for mark in "{" + (form.opening[:1] or "["))
        root = f"{root} | [^{banned}]+"
    return rules.grammar(root)
