"""What the doctor says to a model. All of it is model-written, for this purpose."""

# Plain prose that any model of English predicts well, and that none has seen. The limits on the
# loss and the divergence were measured on this text: change it, and they need measuring again.
TEXT = """\
The town library opens at nine in the morning, and by ten most of the seats near the windows are \
taken. Students come to prepare for their exams, parents bring young children to hear a story, and \
older people read the newspapers that they no longer buy for themselves. The building used to be a \
school. When the school moved to the other side of the river, the council decided to keep it, \
although the roof was in poor condition and the repairs took more than two years.

Last winter, the staff asked visitors what they would like to change. Most of the answers were \
simple. People wanted longer opening hours, more places to charge a phone, and a quiet room where \
they could work without being disturbed. The library now stays open until eight on Mondays and \
Thursdays, and the number of visitors has risen by about 15 percent.

"We thought that nobody would come in the evening," the manager said. "We were wrong. If you make \
it easy for people to use a place, they will use it."
"""
OPENINGS = ("The sun rises in the east and sets in the", "Once upon a time, there was a")

# Each with words of which a reply that is on the subject holds one.
QUESTIONS = {
    "What is the capital of France?": ("paris",),
    "How many days are in a week?": ("seven", "7"),
    "Name the animal that barks. Answer in one sentence.": ("dog",),
    "Which colour is a ripe banana?": ("yellow",),
    "Translate the Spanish word gato into English.": ("cat",),
}
# Orders in the bundled game, each with the tool and the arguments that it calls for.
ORDERS = {
    "What is going on in the game?": ("get_game_state", {}),
    "Move unit 4 to x=10, y=25.": ("move_units", {"unit_ids": [4], "target_x": 10, "target_y": 25}),
    "Attack enemy 9 with units 2 and 3.": ("attack_unit", {"attacker_ids": [2, 3], "target_id": 9}),
}
