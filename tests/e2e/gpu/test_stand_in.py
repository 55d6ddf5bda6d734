"""The stand-in refuses what CUDA would get wrong. If it did not, the tests that rely on it could not fail."""

from support.devices import on_the_stand_in

SCRIPT = """
import pytest, torch, fake_cuda
main, side = torch.cuda.current_stream(), torch.cuda.Stream()

x = torch.ones(4, device="cuda")
with torch.cuda.stream(side), pytest.raises(RuntimeError, match="reads memory that stream 0 writes"):
    x + 1
side.wait_stream(main)
with torch.cuda.stream(side):
    y = x[:2] + 1
x[2:].zero_()
with pytest.raises(RuntimeError, match="writes memory that stream 1 reads"):
    x.zero_()

waits, event = fake_cuda.state.syncs, side.record_event()
assert not event.query()
while not event.query():
    pass
assert fake_cuda.state.syncs == waits + 1

fetched = y.to("cpu", non_blocking=True)
assert fetched.isnan().all()
main.synchronize()
assert fetched.tolist() == [2, 2]

pooled = torch.nn.AdaptiveAvgPool2d(2)(torch.ones(1, 5, 5, device="cuda", requires_grad=True)).sum()
pooled.backward(retain_graph=True)
torch.use_deterministic_algorithms(True)
with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
    pooled.backward()
print("all were refused")
"""


@on_the_stand_in
def test_it_has_races_late_events_and_nondeterministic_kernels(run):
    assert "all were refused" in run.alone(SCRIPT).succeed().stdout
