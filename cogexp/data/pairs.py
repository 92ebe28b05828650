"""A preference record as two rows of tokens with one prompt."""

from cogexp.data.examples import Record
from cogexp.data.masking import ChatMasker, MaskedChat
from cogexp.data.rows import BadRow


def mask_rejected(masker: ChatMasker, record: Record, chosen: MaskedChat) -> MaskedChat:
    if not (ending := record.get("rejected")):
        raise BadRow(
            "objective=dpo needs a rejected answer, and the row has none",
            "Add one, name its column with +data.columns.rejected=COLUMN",
        )
    if ending[0]["role"] != "assistant":
        raise BadRow(
            "the chosen and the rejected chat ask different things", "Give them one prompt"
        )
    messages = record["messages"]
    start = next(
        at for at, x in enumerate(messages) if x["role"] == "assistant" and x.get("weight") != 0
    )
    rejected = masker.mask(record | {"messages": [*messages[:start], *ending]})
    if max(len(chosen.rows), len(rejected.rows)) > 1:
        raise BadRow(
            "the chat template rewrites earlier turns, so an answer of several cannot be one row",
            "Let the chats differ in their last turn alone",
        )
    return rejected
