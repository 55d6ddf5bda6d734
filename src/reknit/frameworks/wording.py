"""Puts reknit's messages into a framework's words. Its users never wrote `job.track` or an inner loop."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reknit.errors import ReknitError, UsageError

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_OUR_NAMES = re.compile(r"\b(job|step)\.[a-z_]+\b|reknit\.(Shards|init)|tracked (dict|object)")
_TERMS = {
    r"the (inner loop|fn of step\.gather)": "the training step",
    r"step\.backward(\(loss\))?": "the backward pass",
    r"before the loop": "before training",
    r"in the loop": "during training",
    r"when the loop (began|starts)": r"when training \1",
    r"a module that is not tracked": "a module outside the model",
    r"before job\.track": "before training",
    r"job\.shard\(model\)": "shard='model'",
    r"job\.shard": "the argument `shard`",
}
_REMEDIES = {
    "job.on_resume": "To train with the new ones, start a new job in another run folder, from {checkpoint}",
    "nn.ParameterList": "Make it a part of the model",
    "job.track": "Make it a part of the model, or an attribute of a callback",
    "tracked dict": "Keep it in an attribute of a callback",
    "reknit.Shards": "To stream, use a datasets.IterableDataset",
}


@dataclass(frozen=True)
class Wording:
    entry: str
    """The adapter's public name."""
    checkpoint: str
    """What the framework resumes from."""
    terms: Mapping[str, str]
    """For each pattern of reknit's, the framework's words."""
    without: str
    """What to change in the script to run it without the adapter."""

    def rephrase(self, message: str) -> str:
        """A remedy that names what such a script lacks is exchanged for another, or left out."""
        first, *rest = _SENTENCE_END.split(message)
        sentences = [self._reword(first), *filter(None, map(self._remedy, rest))]
        return " ".join(sentences).removesuffix("" if message.endswith(".") else ".")

    def rephrase_error(self, error: BaseException | None) -> None:
        if isinstance(error, ReknitError) and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (self.rephrase(error.args[0]),)

    def refuse(self, found: Mapping[str, object]) -> None:
        """`found` says of each feature that cannot heal whether the script uses it."""
        if names := [name for name, is_used in found.items() if is_used]:
            raise UsageError(
                f"{self.entry} cannot heal training with {' or with '.join(names)}. To keep that, {self.without}. "
                "Then launch with `reknit run --max-restarts N`, which restarts all workers after a failure"
            )

    def _remedy(self, sentence: str) -> str | None:
        if not _OUR_NAMES.search(reworded := self._reword(sentence, only_common=True)):
            return self._reword(reworded)
        remedy = next((text for name, text in _REMEDIES.items() if name in sentence), None)
        return remedy and f"{remedy.format(checkpoint=self.checkpoint)}."

    def _reword(self, sentence: str, *, only_common: bool = False) -> str:
        for pattern, words in (_TERMS if only_common else {**_TERMS, **self.terms}).items():
            sentence = re.sub(pattern, words, sentence)
        return sentence
