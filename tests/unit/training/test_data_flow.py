"""Which of a script's variables flow into training, as its source shows."""

import linecache
import textwrap

import pytest

from reknit.training.state.data_flow import flows_in

FUNCTIONS = """
def weight(): return 1 if count < 60 else 0.1
def set_rate(optimizer, done):
    for group in optimizer.param_groups: group["lr"] = 1 / done
def save(model, optimizer, done): torch.save(model.state_dict(), f"{done}.pt")
"""
STEP = "for x in step:\n    loss = model(x)\n    {}\n    step.backward(loss)\noptimizer.step()"


@pytest.mark.parametrize(
    ("body", "flows"),
    [
        (STEP.format("loss = loss * count"), True),
        (STEP.format("if count > 9: loss += 1"), True),
        (STEP.format("loss = loss * weight()"), True),
        ("model.heat = 1 / count\n" + STEP.format(""), True),
        ("helper.set(count)\n" + STEP.format("loss = helper(loss)"), True),
        ("set_rate(optimizer, done=count)", True),
        ("rate = 1 / count\nfor group in groups: group['lr'] = rate", True),
        ("if count % 2: scheduler.step()", True),
        ("clip_grad_norm_(parameters, 1 / count)", True),
        (STEP.format("if count % 9 == 0: print(count, loss)"), False),
        (STEP.format("writer.add_scalar('loss', loss, count)"), False),
        ("if count % 9 == 0:\n    model.eval()\n    loss = model(held)\n" + STEP.format(""), False),
        ("if count % 9 == 0: save(model, optimizer, count)\n" + STEP.format(""), False),
        ("skips, count = False, count + 1\nif not skips: optimizer.step()", False),
        ("count = step.number\n" + STEP.format("loss = loss * count"), False),
    ],
)
def test_a_counter_flows_into_training_only_where_it_is_computed_with(body, flows, tmp_path):
    text = f"for step in steps:\n{textwrap.indent(body, '    ')}\n{FUNCTIONS}"
    (path := tmp_path / "train.py").write_text(text)
    linecache.checkcache()
    exec(code := compile(text, str(path), "exec"), variables := {"__name__": "__main__", "steps": []})
    found = flows_in([(code, 1)], variables)
    assert ("count" in found.to_gradient | found.to_update) == flows
