"""Options that several tools share."""

import argparse


def gpu_layers(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError("must be auto, or a number from 0")
    return text if text == "auto" else int(text)
