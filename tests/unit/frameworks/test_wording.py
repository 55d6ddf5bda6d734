"""An adapter's user is told of their own framework, and their own text is left as it is."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import reknit
from reknit.frameworks import wording
from reknit.lightning.refusals import FRAMEWORK as LIGHTNING
from reknit.transformers.refusals import FRAMEWORK as TRAINER
from reknit.wording import TERMS, Message


def messages_in_the_source():
    """Those whose texts are written out in the call, with a stand-in for each field."""
    for path in Path(reknit.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            is_message = isinstance(call, ast.Call) and getattr(call.func, "id", None) == "Message"
            if is_message and all(isinstance(each, ast.Constant) for each in call.args):
                yield Message(*(each.value for each in call.args), **{each.arg: "FIELD" for each in call.keywords})


@pytest.mark.parametrize("framework", [TRAINER, LIGHTNING], ids=lambda each: each.entry)
def test_no_message_names_what_such_a_script_lacks(framework):
    texts = list(map(framework.wording, messages_in_the_source()))
    assert len(texts) > 30
    assert [text for text in texts if re.search(r"\b(job|step)\.[a-z]|inner loop|reknit\.(init|Shards)", text)] == []


def test_every_remedy_is_for_a_message_that_exists():
    source = "".join(path.read_text() for path in (Path(reknit.__file__).parent / "training").rglob("*.py"))
    assert [code for code in wording._REMEDIES if f'"{code}"' not in source] == []
    assert TERMS.keys() <= TRAINER.wording.terms.keys() & LIGHTNING.wording.terms.keys()


@pytest.mark.parametrize("path", ["/data/job.shard-3/x.pt", "runs/{steps}/the inner loop. Job.track"])
def test_a_users_path_is_left_as_it_is(path):
    error = reknit.UsageError(Message("a-test", "{shard} cannot read {path}", "put it back", path=path))
    assert str(error) == f"job.shard cannot read {path}: put it back"
    error = pickle.loads(pickle.dumps(error))
    error.reword(TRAINER.wording)
    assert str(error) == f"the argument `shard` cannot read {path}: put it back"
    assert (error.code, error.fields) == ("a-test", {"path": path})


def test_a_remedy_for_the_inner_loop_is_exchanged_and_not_dropped():
    (message,) = (each for each in messages_in_the_source() if each.code == "changed-in-a-pass")
    assert TRAINER.wording(message).endswith("different numbers of times. Change it between two steps, in a callback")
