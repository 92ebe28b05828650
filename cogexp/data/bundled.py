"""The data that ships with cogexp, all of it model-written.

Orders to a real-time strategy game, answered with tool calls, which scripts/make_rts_data.py
writes; and the tutorial's support tickets.
"""

from pathlib import Path
from typing import Any

TICKETS = Path(__file__).parent / "tickets"

RTS = "rts"
RTS_TRAIN = Path(__file__).parent / "rts" / "train.jsonl"
RTS_HELD_OUT = Path(__file__).parent / "rts" / "held_out.jsonl"

RTS_BUILDINGS = ["barracks", "farm", "tower", "mine", "stable", "market", "wall", "workshop"]

# It says all that a right answer needs, so that a model that never saw this data is scored fairly.
RTS_PROMPT = f"""Turn the player's order into one tool call. Tools:
get_game_state()
move_units(unit_ids: list[int], target_x: int, target_y: int)
attack_unit(attacker_ids: list[int], target_id: int)
build_building(building_type: str, position_x: int, position_y: int)
Buildings: {", ".join(RTS_BUILDINGS)}.
Reply with JSON only: {{"tool": "<name>", "args": {{...}}}}"""


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_INTEGER = {"type": "integer"}
_IDS = {"type": "array", "items": _INTEGER}

RTS_TOOLS = [
    _tool("get_game_state", "Report the state of the game."),
    _tool(
        "move_units",
        "Move units to a position.",
        unit_ids=_IDS,
        target_x=_INTEGER,
        target_y=_INTEGER,
    ),
    _tool("attack_unit", "Attack an enemy unit.", attacker_ids=_IDS, target_id=_INTEGER),
    _tool(
        "build_building",
        "Put up a building at a position.",
        building_type={"type": "string", "enum": RTS_BUILDINGS},
        position_x=_INTEGER,
        position_y=_INTEGER,
    ),
]
