"""What the launcher and the workers both know of a run's recipe: its command, and the words of `--allow`."""

import difflib
import shlex
import sys
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from reknit.errors import UsageError
from reknit.masking import mask_arguments
from reknit.wording import Message

CHANGES = "changes"
UNTRACKED = "untracked"
LOCAL_COLLECTIVES = "local-collectives"
UNUSED_GRADIENTS = "unused-gradients"
ALLOWABLE = (CHANGES, UNTRACKED, LOCAL_COLLECTIVES, UNUSED_GRADIENTS)

_MOST_WORDS = 400
_LONGEST_WORD = 200
_SHOWN = 4


def parse_allow(names: str | Iterable[str]) -> frozenset[str]:
    """Each item may be several words with commas between them."""
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    words = frozenset(word.strip() for item in items for word in str(item).split(",")) - {""}
    if unknown := sorted(words.difference(ALLOWABLE)):
        raise UsageError(f"{unknown[0]!r} is nothing that can be allowed. Choose from: {', '.join(ALLOWABLE)}")
    return words


def unless_allowed(word: str, refusal: str | Message) -> Message:
    """Add to a refusal how it can be turned off."""
    remedy = "To accept this, launch with `--allow {word}`, or give {init} allow={{{word!r}}}"
    return Message(f"allow-{word}", "{refusal}", remedy, refusal=refusal, word=word)


def command_of(script: str, arguments: Sequence[str]) -> list[str]:
    """The command as a recipe has it: without the script's folder, with secrets masked, and of a bounded size."""
    words = [word.encode(errors="backslashreplace").decode() for word in mask_arguments(arguments)]
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS:] = [" ".join(words[_MOST_WORDS:])]
    name = PurePath(script).name.encode(errors="backslashreplace").decode()
    return [name, *(word if len(word) <= _LONGEST_WORD else _shortened(word) for word in words)]


def own_command() -> list[str] | None:
    """That of this process. A notebook has none, since its kernel's arguments change with every start."""
    main = vars(sys.modules["__main__"])
    if "__file__" not in main:
        return None
    module = getattr(main.get("__spec__"), "name", "__main__").removesuffix(".__main__")
    return command_of(sys.argv[0] if module == "__main__" else module, sys.argv[1:])


def compare_commands(own: Sequence[str], other: Sequence[str]) -> str:
    """Completes "the command has", as in "`--lr 0.1` in place of `--lr 0.2`". It is empty if they are equal."""
    found = []
    for kind, start, end, own_start, own_end in difflib.SequenceMatcher(None, other, own, False).get_opcodes():
        has_flag = kind == "replace" and start and other[start - 1].startswith("-") and "=" not in other[start - 1]
        flag = [other[start - 1]] if has_flag and not other[start].startswith("--") else []
        new = shlex.join([*flag, *own[own_start:own_end]])
        old = shlex.join([*flag, *other[start:end]])
        if kind != "equal":
            found.append(f"`{new}` in place of `{old}`" if new and old else f"`{new}` added" if new else f"no `{old}`")
    return ", ".join(found[:_SHOWN] + ["and more"] * bool(found[_SHOWN:]))


def _shortened(word: str) -> str:
    return f"{word[: _LONGEST_WORD // 2]}...{zlib.crc32(word.encode()):08x}"
