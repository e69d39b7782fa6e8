"""The node's messages for an officer who reads them on a page, and has no shell.

A message is written once, for the command line, and may name a command or a flag. A page names the form that does the
same, or leaves the step to hospital IT. The facts in the message stay.
"""

import re

_COMMAND = r"`dopafed [^`]*`"
_FLAG = r"(?<![^\s(])--[a-z][a-z-]+(?: [A-Z]+\b)?"
_TASKS = {
    r"update (\S+) --columns": r"add it to \1",
    r"update ([\w.-]+)": r"read \1 again",
    "move": "say where it is now",
    "trust": "install it",
    "join": "join the server again",
    "backbone": "install them",
    "ledger --exclusions-confirmed": "confirm the exclusions",
}
# They apply in this order. The first puts a command that ends a sentence into the form that the others look for.
_REWORDINGS = [
    (r": (dopafed node (?:update \S+|[a-z]+)(?: --dataset \S+| --[a-z-]+| [A-Z]+\b)*)\.?", r" `\1`."),
    (r"run `dopafed node withdraw [^`]*`", "withdraw from the study"),
    (r"the same `dopafed node exclude`", "the same exclusion"),
    (rf" See {_COMMAND}\.", ""),
    (r"Copy all 64 characters from `dopafed node review`", "Choose one among the requests"),
    (r"`dopafed node status` says", "The page of requests says"),
    (r"approve with --changed-keys", "tick the box about the changed fingerprint"),
    (r"--(?:series-|column-)?alias(?= should| gives)", "An alias"),
    (r"such as --(?:series-|column-)?alias", "such as"),
    (r"--(?:series-|column-)?alias", "the alias"),
    (r" with --dataset", ""),
    (r"without --task segmentation", "without them"),
    (r"until you then run", "until you then ask"),
    *(
        (rf"\b(?:run|ask) `dopafed node {command}[^`]*`", f"ask hospital IT to {task}")
        for command, task in _TASKS.items()
    ),
    *((rf"\bRun `dopafed node {command}[^`]*`", f"Ask hospital IT to {task}") for command, task in _TASKS.items()),
    (rf"\brun {_COMMAND}", "ask hospital IT"),
    (rf"\bRun {_COMMAND}", "Ask hospital IT"),
    (rf"\b(to|for|or) {_COMMAND}", r"\1 hospital IT"),
    (rf",?(?: with)? (?:{_COMMAND}|{_FLAG})", ", with the help of hospital IT"),
    (rf"{_COMMAND}|{_FLAG}", "Hospital IT"),
]


def for_a_page(message: str) -> str:
    """Reword the commands and flags in one of the node's own messages. Do not give it a researcher's words."""
    for pattern, words in _REWORDINGS:
        message = re.sub(pattern, words, message)
    return message
