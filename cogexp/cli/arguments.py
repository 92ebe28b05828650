"""Options that several tools share."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cogexp.api.model import Shipped
    from cogexp.runtime.asking import Replying


def gpu_layers(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError("must be auto, or a number from 0")
    return text if text == "auto" else int(text)


def within(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) <= most or value == math.inf:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in its own message
    return parse


def add_data_overrides(parser: argparse.ArgumentParser) -> None:
    overrides = parser.add_argument(
        "overrides",
        nargs="+",
        default=[],
        metavar="data.KEY=VALUE",
        help="as in training, such as +data.columns.output=reply or data.max_length=512",
    )
    # With nargs="*", argparse would refuse overrides that come after an option.
    overrides.required = False


def add_replying(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, within(int, 1)
    add("--grammar", action="store_true", help="hold replies to the grammar beside the file")
    add("--max-reply-tokens", type=count, default=512, metavar="N", help="default: 512")
    add("--temperature", type=within(float, 0), default=0.0, metavar="T", help="default: 0")
    add("--threads", type=count, metavar="N", help="default: OMP_NUM_THREADS, or else all cores")
    add("--gpu-layers", type=gpu_layers, default="auto", metavar="N", help="default: auto")


def replying(options: argparse.Namespace, model: "Shipped") -> "Replying":
    from cogexp.runtime.asking import Replying
    from cogexp.runtime.llama.jobs import Sampling

    return Replying(
        options.max_reply_tokens,
        model.grammar() if options.grammar else None,
        options.threads,
        options.gpu_layers,
        sampling=Sampling(temperature=options.temperature),
    )
