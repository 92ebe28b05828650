"""Write the bundled game data from model-written phrasings. The same seed gives the same files.

Each phrasing belongs to one part only: training, held-out or development. The development part
is for choosing hyperparameters without looking at the held-out part, and is not bundled.
"""

import argparse
import json
import random
from itertools import cycle
from pathlib import Path
from typing import Any

from cogexp.core.files import write_text
from cogexp.data.bundled import RTS_BUILDINGS, RTS_HELD_OUT, RTS_PROMPT, RTS_TRAIN

SEED = 0
ROWS = {"train": 384, "held_out": 128, "development": 128}
# Of every 16 orders. Asking for the state has no arguments, so it needs few.
SHARES = {"get_game_state": 2, "move_units": 5, "attack_unit": 5, "build_building": 4}

# Each line is a phrasing. Its place in the list decides its part: see `phrasings_of`.
PHRASINGS = {
    "get_game_state": """
        show game state
        what is the current situation
        give me a status report
        how is the game going
        display the map
        what's happening right now
        report on the battlefield
        list my units and buildings
        I need an overview
        get the state of the game
        how are we doing
        show me the board
        status update
        tell me where things stand
        what do I have at the moment
        describe the current game
        check the state of play
        summarize the match so far
        let me see the whole map
        what does the battlefield look like
        fetch the latest game status
        bring up the overview
        give me the current state
        how many resources do I have
        show the current status
        print the state of the world
        where are all my units
        brief me on the situation
        what is going on out there
        I want to see the game status
        update me on the battle
        show everything we know
        state of the game
        can I get a situation report
        what's our status
        view the current game
        read out the state of the match
        how do things look
        what is the state of my army
        pull up the game info
        show my resources and units
        are we winning
        give me the big picture
        inspect the game
        tell me the status of the match
        what's the score
        display current game information
        catch me up on the game
        I'd like a summary of the game
        refresh the game view
        how does the map look now
        report our current position in the game
        show me what is going on
        run a status check
        what is the game like right now
        give me a rundown of the match
    """,
    "move_units": """
        move {units} over to {place}
        send {units} over to {place}
        move {units} to {place}
        send {units} to {place}
        march {units} to {place}
        {units}, go to {place}
        go to {place} with {units}
        at {place} I need {units}
        have {units} head to {place}
        order {units} to walk to {place}
        relocate {units} to {place}
        bring {units} to {place}
        {place} is where {units} should go
        get {units} to {place}
        I want {units} at {place}
        to {place}, send {units}
        tell {units} to advance to {place}
        pull {units} back to {place}
        reposition {units} to {place}
        {units} must travel to {place}
        destination {place} for {units}
        take {units} to {place}
        head for {place} with {units}
        {units} should regroup at {place}
        rally {units} at {place}
        retreat to {place} with {units}
        dispatch {units} to {place}
        {units} to {place}
        make {units} run to {place}
        let {units} proceed to {place}
        set {place} as the destination of {units}
        lead {units} toward {place}
        shift {units} to {place}
        gather at {place}: {units}
        {units}: fall back to {place}
        deploy {units} to {place}
        walk {units} across to {place}
        the new position for {units} is {place}
        station {units} at {place}
        move to {place} using {units}
        direct {units} to {place}
        {units} can move on to {place}
        transfer {units} to {place}
        scout {place} with {units}
        guide {units} to {place}
        I need {units} to move to {place}
        withdraw {units} to {place}
        {place} is the meeting point for {units}
        advance on foot to {place} with {units}
        command {units} to go to {place}
        select {units} and move to {place}
        put {units} at {place}
        {units} will march to {place}
        waypoint {place}, move {units} there
        hurry {units} to {place}
        pick {place} and send {units} there
    """,
    "attack_unit": """
        attack {enemy} using {units}
        have {units} strike {enemy}
        attack {enemy} with {units}
        {units}, attack {enemy}
        order {units} to attack {enemy}
        use {units} to destroy {enemy}
        kill {enemy} with {units}
        tell {units} to fire on {enemy}
        take out {enemy} with {units}
        {units} should engage {enemy}
        send {units} to fight {enemy}
        {enemy} must be attacked by {units}
        focus the fire of {units} on {enemy}
        hit {enemy} using {units}
        make {units} charge {enemy}
        destroy {enemy}, use {units}
        I want {units} to take down {enemy}
        {enemy} is a threat, attack it with {units}
        let {units} shoot {enemy}
        open fire on {enemy} with {units}
        {units}: eliminate {enemy}
        get {units} to assault {enemy}
        engage {enemy} with {units}
        with {units}, strike at {enemy}
        finish off {enemy} using {units}
        {units} must kill {enemy}
        set {units} on {enemy}
        launch an attack on {enemy} with {units}
        {enemy} should be destroyed by {units}
        command {units} to hit {enemy}
        ambush {enemy} with {units}
        select {units} and attack {enemy}
        aim {units} at {enemy} and fire
        go after {enemy} with {units}
        {units} will attack {enemy}
        fight {enemy} using {units}
        wipe out {enemy} with {units}
        I need {enemy} killed by {units}
        direct {units} to shoot at {enemy}
        {units} can take on {enemy}
        move {units} in to attack {enemy}
        strike {enemy}; the attackers are {units}
        bring down {enemy} with {units}
        have {enemy} attacked by {units}
        {units} versus {enemy}, attack
        start a fight between our {units} and {enemy}
        shoot {enemy} with {units}
        unleash {units} on {enemy}
        using {units}, eliminate {enemy}
        see {enemy}? have {units} kill it
        crush {enemy} with {units}
        {units} ought to raid {enemy}
        pick {enemy} and let {units} fire at it
        assault {enemy} with {units}
        ask {units} to hunt down {enemy}
        deal with {enemy}: send {units} to attack
    """,
    "build_building": """
        build one {building} at {place}
        put up a {building} on {place}
        build a {building} at {place}
        construct a {building} at {place}
        at {place}, build a {building}
        place a {building} at {place}
        I need a {building} at {place}
        on {place}, construct a new {building}
        erect a {building} at {place}
        set up a {building} at {place}
        {place} needs a {building}
        start a {building} at {place}
        new {building} at {place}
        make a {building} on {place}
        we should have a {building} at {place}
        use {place} for a {building}
        raise a {building} at {place}
        create a {building} at {place}
        add a {building} at {place}
        a {building} should be built at {place}
        {place} is a good spot for a {building}
        have the workers build a {building} at {place}
        begin construction of a {building} at {place}
        {building} at {place}
        put a {building} at {place}
        go to {place} and build a {building}
        lay the foundation of a {building} at {place}
        I want a new {building} on {place}
        establish a {building} at {place}
        order a {building} for {place}
        at {place} we need another {building}
        get a {building} built at {place}
        let's build a {building} over at {place}
        the next {building} goes at {place}
        drop a {building} on {place}
        site {place}, building {building}
        plan a {building} at {place}
        on {place} there should be a {building}
        queue a {building} at {place}
        build at {place}: a {building}
        expand with a {building} at {place}
        give me a {building} at {place}
        start building a {building} on {place}
        pick {place} and put a {building} there
        one more {building}, at {place}
        tell the builders to make a {building} at {place}
        set down a {building} at {place}
        {place} is where the {building} should be built
        assemble a {building} at {place}
        time to build a {building} at {place}
        install a {building} at {place}
        for {place}, order a new {building}
        our base needs a {building} at {place}
        construct at {place} a {building}
        work on a {building} at {place}
        a new {building} belongs at {place}
    """,
}
PLACES = [
    "({x}, {y})",
    "({x},{y})",
    "{x}, {y}",
    "position {x}, {y}",
    "[{x}, {y}]",
    "x={x}, y={y}",
    "x {x} y {y}",
    "y={y}, x={x}",
]
ENEMIES = ["enemy {}", "enemy unit {}", "target {}", "hostile {}", "enemy #{}"]
OPENINGS = ["", "", "", "", "please ", "now ", "quick, ", "okay, "]
ENDINGS = ["", "", "", ".", ".", "!", " now", ", thanks"]


def phrasings_of(tool: str, part: str) -> list[str]:
    """Of every seven phrasings, the first is held out and the second is for development."""
    lines = [line.strip() for line in PHRASINGS[tool].strip().splitlines()]
    parts = cycle(["held_out", "development", *["train"] * 5])
    return [line for line, owner in zip(lines, parts, strict=False) if owner == part]


def numbers(count: int, rng: random.Random) -> list[int]:
    """Different numbers of one to three digits."""
    chosen: dict[int, None] = {}
    while len(chosen) < count:
        chosen[rng.randint(*rng.choice([(1, 9), (10, 99), (10, 99), (100, 999)]))] = None
    return list(chosen)


def name_units(ids: list[int], rng: random.Random) -> str:
    noun = rng.choice(["unit", "unit", "unit", "soldier", "troop"])
    mark = rng.choice(["", "", "", "#"])
    *others, last = [f"{mark}{number}" for number in ids]
    if not others:
        return f"{noun} {last}"
    return f"{noun}s {', '.join(others)}{rng.choice([' and ', ' and ', ', '])}{last}"


def fill(tool: str, phrasing: str, rng: random.Random) -> tuple[str, dict[str, Any]]:
    """An order in this phrasing, and the arguments that it asks for."""
    target, *ids = numbers(1 + rng.choice([1, 1, 2, 2, 3, 3, 4, 5]), rng)
    x, y = numbers(2, rng)
    building = rng.choice(RTS_BUILDINGS)
    order = phrasing.format(
        units=name_units(ids, rng),
        place=rng.choice(PLACES).format(x=x, y=y),
        enemy=rng.choice(ENEMIES).format(target),
        building=building,
    )
    arguments: dict[str, dict[str, Any]] = {
        "get_game_state": {},
        "move_units": {"unit_ids": ids, "target_x": x, "target_y": y},
        "attack_unit": {"attacker_ids": ids, "target_id": target},
        "build_building": {"building_type": building, "position_x": x, "position_y": y},
    }
    return order, arguments[tool]


def vary(order: str, rng: random.Random) -> str:
    order = rng.choice(OPENINGS) + order + rng.choice(ENDINGS)
    return order[0].upper() + order[1:] if rng.random() < 0.5 else order


def make_part(part: str) -> str:
    rng = random.Random(f"{SEED} {part}")
    calls: dict[str, dict[str, Any]] = {}
    for tool, share in SHARES.items():
        phrasings = phrasings_of(tool, part)
        wanted = len(calls) + ROWS[part] * share // sum(SHARES.values())
        for index, phrasing in enumerate(cycle(phrasings)):
            order, arguments = fill(tool, phrasing, rng)
            if index >= len(phrasings):  # each phrasing appears once as it was written
                order = vary(order, rng)
            calls.setdefault(order, {"tool": tool, "args": arguments})
            if len(calls) == wanted:
                break
    lines = [as_line(order, call) for order, call in calls.items()]
    rng.shuffle(lines)
    return "".join(lines)


def as_line(order: str, call: dict[str, Any]) -> str:
    turns = {"system": RTS_PROMPT, "user": order, "assistant": json.dumps(call)}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return json.dumps({"messages": messages}) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--development", type=Path, metavar="FILE", help="write only the development part, to FILE"
    )
    development = parser.parse_args().development
    if development:
        write_text(development, make_part("development"))
    else:
        write_text(RTS_TRAIN, make_part("train"))
        write_text(RTS_HELD_OUT, make_part("held_out"))


if __name__ == "__main__":
    main()
