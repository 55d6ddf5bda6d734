"""What an adapter says in place of reknit's own words and remedies, and how it refuses what cannot heal."""

import os
from collections.abc import Mapping

from reknit import heal_conf
from reknit.errors import UsageError
from reknit.recipe import ALLOWABLE
from reknit.wording import Wording

_TERMS = {
    "backward": "the backward pass",
    "inner_loop": "the training step",
    "shard": "the argument `shard`",
    "shard_model": "shard='model'",
    "track": "training",
    "use_the_steps_loss": "",
}
_IN_A_CALLBACK = "Keep it in an attribute of a callback"
_LEAVE_IT = "Return the loss from the training step, and leave the backward pass and the update to the trainer"
_REMEDIES = {
    **dict.fromkeys(("backward-too-early", "backward-too-late", "plain-backward", "step-too-early"), _LEAVE_IT),
    **dict.fromkeys(
        ("untracked-inner-optimizer", "untracked-optimizer", "untracked-scheduler"), "Give it to the trainer"
    ),
    **dict.fromkeys(("new-parameter", "untracked-parameter"), "Make it a part of the model"),
    "changed-in-a-pass": "Change it between two steps, in a callback",
    "changed-settings": (
        "A new rate or schedule takes effect with `--allow changes`. For any other setting, start a new job in another "
        "run folder from the saved weights alone, since {checkpoint} brings the old one back"
    ),
    "lost-counters": "Compute it from the global step, and launch with `--allow changes`",
    "epoch-reset": "To number the epochs yourself, call set_epoch in a callback at the start of each epoch",
    "local-collective": "A loss that gathers other workers' samples sees one batch here: make that larger",
    "loop-after-an-error": "Let that error end the script",
    "loop-in-a-loop": "Train one model after another",
    "sampler-changed": (
        "Seed a sampler's own generator, and keep its state in its attributes. Change a sampler, or the dataset's "
        "length, only between two epochs. Resume with the same sampler, and if that sorts by length, the same batch"
    ),
    "untracked-state": f"{_IN_A_CALLBACK} or of the model, or compute it from the global step",
    "unindexed-training-data": "To stream, use an IterableDataset",
    "untracked-module": "Make it a part of the model, or an attribute of a callback",
    "unused-gradients": "Step the optimizer in every step, and let the trainer accumulate",
    "used-sharded-state": "Let the trainer save it",
    "used-sharded-weight": (
        "A weight can be used in the training step and in an evaluation. For an EMA, or anything else that needs the "
        "weights between steps, shard only the optimizer"
    ),
    "not-repeatable": "Use the global generators, and change state between two steps, in a callback",
    "written-attribute": "Compute it from the global step, or change it between two steps, in a callback",
    "lacking-scheduler": "Give it to the trainer, and start a new run",
}


WITHOUT_HEALING = (
    "Then launch with `reknit run --max-restarts N`. That restarts all workers after a failure, and the script must "
    "then resume from its own checkpoint by itself"
)


class Framework:
    def __init__(self, entry: str, without: str, terms: Mapping[str, str]) -> None:
        """`entry` is the adapter's public name, and `without` says how to run the script without the adapter.

        `terms` has what `is_lead` and `steps` are called in the framework, and the `checkpoint` that it resumes from.
        """
        self.entry = entry
        self.wording = Wording({**_TERMS, **terms, "init": entry}, _REMEDIES)
        self._without = without
        if heal_conf.VARIABLE in os.environ:
            self.entry, self._without = "reknit run --heal", "leave out --heal"
            remedies = {f"allow-{word}": "To accept this, launch with `--allow {word}`" for word in ALLOWABLE}
            self.wording = Wording({**_TERMS, **terms, "init": "--heal-conf"}, _REMEDIES | remedies)

    def refuse(self, found: Mapping[str, object]) -> None:
        """`found` says of each feature that cannot heal whether the script uses it."""
        if names := [name for name, is_used in found.items() if is_used]:
            raise UsageError(
                f"{self.entry} cannot heal training with {' or with '.join(names)}. To keep that, {self._without}. "
                + WITHOUT_HEALING
            )
