"""Telling the user what happened to their data."""

from cogexp import console
from cogexp.data.reading import ReadCounts, Tally


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def reading_lines(path: str, counts: ReadCounts, duplicates: int) -> list[str]:
    facts = [f"{counted(counts.rows, 'row')} read", counted(duplicates, "duplicate")]
    if counts.blank:
        facts.append(f"{counted(counts.blank, 'blank row')} left out")
    if counts.unwanted:
        facts.append(f"{counted(counts.unwanted, 'row')} left out as marked not to be trained")
    lines = [f"{path}: {', '.join(facts)}. Shape: {'; '.join(counts.shapes)}."]
    lines += [f"  {note}" for note in counts.notes[:5]]
    if len(counts.notes) > 5:
        lines.append(f"  {counted(len(counts.notes) - 5, 'more note')} like these.")
    if counts.bad.count:
        skipped = counted(counts.bad.count, "bad row")
        lines.append(f"Warning: {skipped} skipped. The first is {counts.bad.first}.")
    return lines


def warn_of(tally: Tally, part: str, problem: str) -> None:
    if tally.count:
        console.warn(f"{counted(tally.count, f'{part} row')} {problem} (first: {tally.first}).")
