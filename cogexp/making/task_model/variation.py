"""Many rows from few: variations that keep a row's answer, and others that a teacher must answer.

A word is replaced about as often as new rows would have a new word in its place, which is often
for a word that the rows have once, and seldom for a common one.
"""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from random import Random

from cogexp.data.framing import LETTERS, Frame, Row
from cogexp.making.task_model.encoder import RUN, Encoder
from cogexp.making.task_model.lexicon import Lexicon, Meanings

_WORD, _RUN = re.compile(LETTERS), re.compile(rf"{LETTERS}|[0-9]+")
_SPACED = re.compile(rf"\s*(?:{LETTERS}|\d+|\S)")
_TOPICAL, _PLAIN_WORDS, _BALANCE = 0.5, 100, 0.6
_NOISE, _NOVELTY = 0.03, 0.4  # a word is changed at NOISE + NOVELTY / (its count + 1)
_LEAST_MADE_UP, _SWAPPED, _DOUBLED = 0.04, 0.5, 0.02
_STRANGE = string.printable + "äéíñöøßçžłЖдяλω€£“”’–…你好世界こん한글😀👍"
_IN_NAMES = "'-àáâãäåæçèéêëìíîïñòóôõöøùúûüýþßłıšžčćğşőř"
_LONGEST_STRAY = 700  # words


class Varier:
    def __init__(
        self, frame: Frame, rows: Sequence[Row], encoder: Encoder, meanings: Meanings | None
    ) -> None:
        self.frame, self.rows, self._segments = frame, rows, encoder.segments

        def words(text: str) -> list[str]:
            return encoder.words_in(text.lower())

        distinct = list(dict.fromkeys(rows))
        context = Counter(x for row in distinct for x in words(" ".join(row.parts[::2])))
        self._in_values = Counter(
            (tag, word)
            for row in distinct
            for tag, value in zip(row.tags, row.parts[1::2], strict=True)
            for word in _RUN.findall(value.lower())
        )
        self._rare: dict[int, list[str]] = defaultdict(list)
        for (tag, word), count in self._in_values.items():
            self._rare[tag] += [word] * (count <= 2 and word.isalpha())
        values = Counter(x for row in distinct for x in zip(row.tags, row.parts[1::2], strict=True))
        lone = Counter(tag for (tag, _), count in values.items() if count == 1)
        totals = Counter(tag for tag, _ in values.elements())
        self._novelty = {tag: lone[tag] / total for tag, total in totals.items()}
        self.words = Counter(x for row in distinct for x in words(row.request))
        requests = list(dict.fromkeys(row.request for row in distinct))
        self.lexicon = lexicon = Lexicon(self.words, context, requests, encoder, meanings)
        self._all, self._common = lexicon.all, lexicon.common
        self._own = [x for x, n in context.items() for _ in range(math.isqrt(n))] or self._common
        # Where the frame has copies, a choice often hangs on the one word that names it.
        named = {x for _, literal in frame.options for x in words(literal)} if frame.copies else ()
        self._rates = {
            word: _NOISE + _NOVELTY / (count + 1)
            if word not in named and word.encode()[1:]
            else 0.0
            for word, count in context.items()
        }
        self._rate_of: dict[str, float] = {}
        self._units = [_SPACED.findall(" " + row.request) for row in rows]
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._alike: dict[object, list[int]] = defaultdict(list)
        for at, row in enumerate(rows):
            self._alike[row.chosen, row.tags].append(at)
            for place, unit in enumerate(self._units[at]):
                self._places[unit].append((at, place))
        # A rare choice needs as many variations as a common one, and has fewer rows to give them.
        counts = Counter(x for row in rows for x in row.chosen or [-1])
        rarest = (min(counts[x] for x in row.chosen or [-1]) for row in rows)
        self._rarity = list(accumulate(count**-_BALANCE for count in rarest))
        self._combines = any(field.member for field in frame.fields)
        self.take_values(rows)

    def take_values(self, rows: Sequence[Row]) -> None:
        """From now on, copied values are swapped for those of these rows."""
        self._values: dict[tuple[int, int], list[str]] = defaultdict(list)
        for row in rows:
            lead = self.frame.lead_of(row) if row.tags else -1
            for tag, value in zip(row.tags, row.parts[1::2], strict=True):
                self._values[tag, lead].append(value)

    def kept(self, row: Row, random: Random) -> Row:
        """The answer stays, with any copies as they now are."""
        parts, lead = list(row.parts), self.frame.lead_of(row) if row.tags else -1
        parts[::2] = [self._disturbed(part, random) for part in parts[::2]]
        for at, tag in enumerate(row.tags if not row.texts else ()):  # a text may follow from them
            value = parts[2 * at + 1]
            # A value that touches a letter or digit could run into it.
            if (parts[2 * at][-1:] + " ")[0].isalnum() or parts[2 * at + 2][:1].isalnum():
                if value.isdigit():
                    parts[2 * at + 1] = self._made_up(tag, value, random)
                if value.isascii():
                    continue
            if random.random() < _SWAPPED:
                value = random.choice(self._values.get((tag, lead)) or [value])
            value = self._made_up(tag, value, random)
            if random.random() < _DOUBLED * self._novelty.get(tag, 1.0):
                value = _with_a_word_twice(value, random)
            parts[2 * at + 1] = value
        if self.frame.spells and not row.texts and (chance := random.random()) < 0.16:
            parts = _restyled(parts, chance / 0.16, random)
        return Row(tuple(parts), row.tags, row.chosen, row.texts)

    def loose(self, random: Random) -> str:
        """A request like the task's, whose answer may be any."""
        at, chance = self._drawn(random), random.random()
        units, row = self._units[at], self.rows[at]
        place = random.randrange(len(units) or 1)
        if chance < 0.35 and units:  # it goes on as another row does after the same word
            other, there = random.choice(self._places[units[place]])
            units = units[:place] + self._units[other][there:]
        elif chance < 0.65:
            alike = self._alike[row.chosen, row.tags]
            is_alike = chance < 0.55 and not self._combines  # or new sets of labels are wanted
            other = random.choice(alike) if is_alike else self._drawn(random)
            more = self._units[other]
            head = units[: place + 1] if random.random() < 0.7 else units
            units = head + more[random.randrange(len(more) or 1) :]
        elif chance < 0.72:
            start = random.randrange(len(units) // 2 + 1)
            units = units[start : start + random.randint(len(units) // 3 + 1, len(units) + 1)]
        if (topic := self.lexicon.topics.get(row.request)) and random.random() < _TOPICAL:
            units = self._reworded(units, topic, random)
        text = "".join(units).lstrip()
        return self._disturbed(
            text, random, 0.25 * random.random() * (not self.frame.copies) + 0.03
        )

    def _drawn(self, random: Random) -> int:
        return random.choices(range(len(self.rows)), cum_weights=self._rarity)[0]

    def _reworded(self, units: list[str], topic: list[str], random: Random) -> list[str]:
        """With other words of its topic, so that the student hears the teacher on each."""
        share, changed = random.uniform(0.15, 0.7), []
        for unit in units:
            word = unit.lstrip()
            is_plain = self.lexicon.rank.get(word.lower(), _PLAIN_WORDS) < _PLAIN_WORDS
            if self._rates.get(word.lower()) and not is_plain and random.random() < share:
                unit = unit.replace(word, _cased(random.choice(topic), word))
            changed.append(unit)
        return changed

    def stray(self, random: Random) -> str:
        """Any text at all, which must get a well-formed answer too."""
        chance, count = random.random(), round(_LONGEST_STRAY ** (random.random() ** 3))
        if chance < 0.43:
            return "".join(random.choices(_STRANGE, k=min(count - 1, 100)))
        if chance < 0.57:
            return (random.choice([*_STRANGE, *self._common]) + " " * (chance < 0.51)) * count
        words = random.choice([self._common, self.lexicon.known, self._all])
        return " ".join(random.choices(words, k=count))

    def long(self, random: Random) -> str:
        """Several requests with one answer, or one among words that say nothing."""
        own, count = random.choice(self.rows), round(_LONGEST_STRAY ** (random.random() ** 3))
        if random.random() < 0.5:
            alike = random.choices(self._alike[own.chosen, own.tags], k=count // 12 + 1)
            return " ".join(self.rows[at].request for at in alike)[: 6 * _LONGEST_STRAY]
        words = random.choices(self._common, k=count)
        words.insert(random.randint(0, count), own.request)
        return " ".join(words)

    def foreign(self, random: Random) -> str:
        """A request that is built as the task's are, and is about something else."""
        words, plain = self._all, 30 * 20 ** random.random()
        text = random.choice(self.rows).request
        if random.random() < 0.5:
            text = "".join(_SPACED.findall(text)[: random.randint(3, 12)])

        def changed(word: str) -> str:
            if not word.encode()[1:] or self.lexicon.rank.get(word.lower(), plain) < plain:
                return word
            for _ in range(10):  # common words more often, as in any text
                new = words[int(len(words) ** random.uniform(0.45, 1)) - 1]
                if self.words[new] < 2:
                    break
            return _cased(new, word)

        text = RUN.sub(lambda found: "".join(map(changed, self._segments(found[0]))), text)
        return _WORD.sub(lambda found: changed(found[0]), text)

    def _disturbed(self, text: str, random: Random, more: float = 0.0) -> str:
        rates, draw = self._rate_of, random.random

        def unspaced(run: re.Match[str]) -> str:
            return "".join(
                self._other(x, random).replace(" ", "")
                if (rate := self._rates.get(x, _NOISE)) and draw() < rate + more
                else x
                for x in self._segments(run[0])
            )

        words = (text if text.isascii() else RUN.sub(unspaced, text)).split(" ")
        for at, word in enumerate(words):
            if (rate := rates.get(word)) is None:
                found = _WORD.search(word)
                rate = self._rates.get(found[0].lower(), _NOISE) if found else 0.0
                if not found or found[0].lower() in self._rates:
                    rates[word] = rate
            if rate and draw() < rate + more and (found := _WORD.search(word)):
                words[at] = (
                    word[: found.start()] + self._other(found[0], random) + word[found.end() :]
                )
        return " ".join(x for at, x in enumerate(words) if x or at in (0, len(words) - 1)) or text

    def _other(self, word: str, random: Random) -> str:
        chance = random.random()
        if chance < 0.25:
            return ""
        if chance < 0.6:
            return _cased(random.choice(self.lexicon.near.get(word.lower()) or self._common), word)
        if chance < 0.68:
            return _mistyped(word, random)
        if chance < 0.76:  # mostly one that the student must spell
            return _cased(random.choice(self._all), word)
        new = random.choice(self._own if random.random() < 0.5 else self._common)
        return (
            _cased(new, word)
            if chance < 0.84
            else f"{word} {new}"
            if chance < 0.92
            else f"{new} {word}"
        )

    def _made_up(self, tag: int, value: str, random: Random) -> str:
        def changed(found: re.Match[str]) -> str:
            word = found[0]
            count = self._in_values.get((tag, word.lower()), 1)
            if random.random() > _LEAST_MADE_UP + self._novelty.get(tag, 1.0) / (count + 1):
                return word
            if word.isdigit():
                size = len(word)
                if word[0] == "0" or found.start():  # minutes, say, or decimals
                    return word[0] + "".join(random.choices(string.digits, k=size - 1))
                size = max(size + random.choice([0] * 12 + [-1, 1, 1, 2]), 1) if size < 20 else 20
                return str(random.randrange(10 ** (size - 1) * (size > 1), 10**size))
            chance, rare = random.random(), self._rare[tag] or self._common
            if chance < 0.35:
                new = random.choice(self.lexicon.far.get(word.lower()) or rare)
            elif chance < 0.7:
                other = random.choice(rare)
                new = word[: random.randint(1, len(word))] + other[random.randrange(len(other)) :]
            elif chance < 0.8:
                new = random.choice(rare)
            elif chance < 0.94:
                new = random.choice(self._all)
            else:
                at = random.randint(0, len(word))
                new = (
                    word[:at] + random.choice(_IN_NAMES[2 * (not 0 < at < len(word)) :]) + word[at:]
                )
            # A word of the task's has a place of its own, as a country has, which is no city.
            is_taken = new.lower() in self.words and (tag, new.lower()) not in self._in_values
            return word if is_taken else _cased(new.lower(), word)

        return _RUN.sub(changed, value)


def _cased(word: str, like: str) -> str:
    return word.upper() if like[1:].isupper() else word.capitalize() if like[0].isupper() else word


def _with_a_word_twice(value: str, random: Random) -> str:
    """Few names have one, and it takes more to copy than to go on from the last word."""
    words = value.split(" ")
    at = random.randrange(len(words))
    return " ".join(words[: at + 1] + words[at:]) if words[at].isalpha() else value


def _mistyped(word: str, random: Random) -> str:
    if len(word) < 4:
        return word
    at = random.randrange(1, len(word) - 1)
    one, two = word[at], word[at + 1]
    return word[:at] + random.choice([two + one, two, one + one + two]) + word[at + 2 :]


def _restyled(parts: list[str], chance: float, random: Random) -> list[str]:
    """Case and punctuation as others would type them. `chance` is from 0 to 1."""
    if chance < 0.05:
        return [part.upper() for part in parts]
    if chance < 0.25:
        return [part.lower() for part in parts]
    if chance < 0.35:
        return [
            x.title() if at % 2 and x.islower() and x.replace(" ", "").isalpha() else x
            for at, x in enumerate(parts)
        ]
    if chance < 0.6:
        return [parts[0][:1].upper() + parts[0][1:], *parts[1:]]
    if chance < 0.65 and parts[1:]:
        return [parts[0] + '"', parts[1], '"' + parts[2], *parts[3:]]
    return [*parts[:-1], parts[-1].rstrip(".?!") + random.choice(["", ".", "?", "!", "\n", " "])]
