"""Messages that an adapter can put into its framework's words. Its users never wrote `job.track` or an inner loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TERMS = {
    "backward": "step.backward",
    "init": "reknit.init",
    "inner_loop": "the inner loop",
    "is_lead": "job.is_lead",
    "shard": "job.shard",
    "shard_model": "job.shard(model)",
    "steps": "job.steps",
    "track": "job.track",
    "use_the_steps_loss": " (use step.loss)",
}
"""What each name stands for in a script with a loop of its own."""


class Message:
    """`problem` and `remedy` are templates for `str.format`, over `fields` and `TERMS`.

    A user's text, such as a path, belongs in a field, where nothing changes it.
    """

    def __init__(self, code: str, problem: str, remedy: str = "", /, **fields: object) -> None:
        self.code = code
        self.problem = problem
        self.remedy = remedy
        self.fields = fields

    def __format__(self, spec: str) -> str:
        raise TypeError("a Message must become text through a Wording")


@dataclass(frozen=True)
class Wording:
    terms: Mapping[str, str] = field(default_factory=dict)
    remedies: Mapping[str, str] = field(default_factory=dict)
    """Templates, by the code of the message whose remedy they replace."""

    def __call__(self, message: str | Message) -> str:
        if isinstance(message, str):
            return message
        fields = {name: self(each) if isinstance(each, Message) else each for name, each in message.fields.items()}
        template = message.problem
        if remedy := self.remedies.get(message.code, message.remedy):
            template += (": " if remedy[0].islower() else ". ") + remedy
        return template.format_map({**TERMS, **self.terms, **fields})


OWN_LOOP = Wording()
