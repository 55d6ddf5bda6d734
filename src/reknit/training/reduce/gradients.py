"""Sums the gradients of a step over its micro-batches and its members."""

import functools
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from reknit.core.effects import GroupBroken
from reknit.core.partition import Assignment
from reknit.errors import UsageError
from reknit.training.comm.group import Group, Summand
from reknit.training.reduce.buckets import Bucket, ParameterSpec, plan_buckets
from reknit.training.reduce.exact import ExactSums
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import add_all
from reknit.wording import Message

_MAX_PENDING_BYTES = 25 << 20
_SLOTS = 1 << 16
"""The elements that the last bucket has for the members' messages."""
_SMALL, _SAMPLED = 1 << 14, 4

NOT_STEP_BACKWARD = Message(
    "plain-backward",
    "reknit cannot weigh the gradient of a plain backward pass",
    "write step.backward(loss) in place of loss.backward()",
)
SPARSE = "{} has a sparse gradient, which reknit cannot average: pass sparse=False"
CAUGHT_IN_BACKWARD = Message(
    "caught-in-backward",
    "an error in {backward} was caught, but part of that gradient has already been added",
    "Let it through: the worker is replaced, and the step is done again",
)

Show = Callable[[str, Tensor], None]


class GradientSum:
    """Sums the gradients of a pass. The methods are in the order in which each attempt calls them."""

    inspect: Callable[[int, list[Tensor]], None] | None = None
    """In exact mode, this is shown each micro-batch's position and its own gradient."""
    is_link_slow = False
    """The sums should begin as early as they can. All members must change this at once."""
    overlaps = True
    """Sums may begin during the last backward pass."""
    takes_any = False
    """Any parameter may get a gradient, whether it requires one now or not. All members must change this at once."""
    has_late_gradient = False
    """A gradient arrived in a bucket that was already being summed, as reentrant checkpointing can cause."""
    refusal: Message | None = None
    """Why a backward pass outside the inner loop would now be a mistake."""
    layout_checksum = 0
    """This is equal on members that train the same parameters."""

    def in_trial(self, group: Group, show: Show) -> AbstractContextManager[None]:
        """In this block, `backward` gives each parameter's name and gradient to `show`, and sums nothing."""
        raise NotImplementedError

    def begin(self, group: Group, assignment: Assignment, *, may_accumulate: bool) -> None:
        raise NotImplementedError

    def backward(self, loss: Tensor, factor: float, position: int, *, is_last: bool, is_extra: bool) -> Tensor | float:
        """Add `factor` times the gradient of `loss`, unless it `is_extra`. Return the sum of a little of it."""
        raise NotImplementedError

    def flush(self) -> bytes:
        """End this member's share. Return a bit for each parameter, set if the share gave it a gradient."""
        raise NotImplementedError

    def wait_for_buckets(self, group: Group) -> Summand | None:
        """Return once every early collective has begun, so that the next one is the same for all members.

        That one must also sum the bucket that this returns.
        """

    def reduce(self, group: Group, touched: list[bytes], factor: float) -> None:
        """Begin to sum what is left, given what `flush` returned on each member. `group.wait` finishes that."""
        raise NotImplementedError

    def has_overflowed(self) -> bool:
        raise NotImplementedError

    def publish(self) -> bool:
        """Make the sum, times the `factor` of `reduce`, the parameters' gradient. Returns whether there is any."""
        raise NotImplementedError

    def abandon_buckets(self) -> None:
        """Use new memory from the next attempt on, since a stranded collective may yet write to the old."""

    def close(self) -> None:
        raise NotImplementedError


class Gradients(GradientSum):
    """The gradients of a model that every member has whole.

    Each backward pass starts with no `.grad` and an unscaled loss, as on a rank of DDP, so that hooks and custom
    autograd functions see what they would see there. Its gradients are weighted only as they are added to the buckets.

    Every member starts the same collectives in the same order. Buckets of parameters that an optimizer updates
    are *eager*: each is summed as soon as the member's last backward pass has filled it. The others, which mostly
    belong to copies such as an EMA, are summed only if some member turns out to have touched them. In exact mode
    buckets are eager only on a slow link.

    On the CPU the last eager bucket is held back, and is summed in the collective that carries the losses. On a GPU
    those go over Gloo, beside NCCL's work, since what an aborted NCCL kernel delivers may be garbage.
    """

    def __init__(self, tracked: TrackedObjects, *, exact: bool, max_partial_sums: int) -> None:
        """`max_partial_sums` is as for `ExactSums`."""
        self._tracked = tracked
        self._exact = exact
        self._max_partial_sums = max_partial_sums
        self._layout: object = None
        """All that the present buckets were made from."""
        self._buckets: list[Bucket] = []
        self._optimized = self._eager = self._launched = 0
        """How many of the buckets, from the first, an optimizer updates; are eager; and are being summed."""
        self._held_back: Bucket | None = None
        self._touched_by_any = 0
        """A bit for each parameter to which some member has given a gradient."""
        self._position = 0
        self._stream: torch.cuda.Stream | None = None
        """On a GPU, the stream on which the present backward pass was called. The buckets are used only there."""
        self._sums: ExactSums | None = None
        self._hooks: list[RemovableHandle] = []
        self._group: Group | None = None
        """The group is set from `begin` to `flush`."""
        self._in_backward = self._in_last_backward = self._backward_failed = False
        self._correction = self._factor = 1.0
        """What the present backward pass's gradients are multiplied by."""
        self._touched: set[int] = set()
        self._delivered: set[int] = set()
        self._held: dict[nn.Parameter, Tensor] = {}
        """The views that show as `.grad` between backward passes."""
        self._versions: list[tuple[Tensor, int]] = []
        self._pending: dict[nn.Parameter, Tensor] = {}
        """Gradients on a GPU that have yet to be added to their buckets."""
        self._pending_bytes = 0
        self._latest: deque[Tensor] = deque(maxlen=_SAMPLED)
        """The last small gradients of a backward pass. A NaN anywhere on the way nearly always reaches these."""
        self._show: Show | None = None

    @contextmanager
    def in_trial(self, group: Group, show: Show) -> Iterator[None]:
        self._clear()
        self._group = group
        self._show = show
        yield
        self._group = self._show = None

    def begin(self, group: Group, assignment: Assignment, *, may_accumulate: bool) -> None:
        self._clear()
        self._eager = 0 if self._sums else self._optimized
        self._held_back = None
        if self._sums:
            self._sums.begin(group, assignment)
        self._group = group
        self._touched = set()
        self.has_late_gradient = False
        if may_accumulate and self._buckets:
            # A zero_grad() before the first micro-batch harms nothing until a peer is lost and this member gets
            # a second one. With one gradient in place from the start, it is detected in the first step.
            parameter = self._buckets[0].parameters[0]
            view = self._buckets[0].views[0]
            parameter.grad = view.zero_()
            self._held = {parameter: view}
            self._versions = [(view, view._version)]
        if self._sums and self.is_link_slow and group.size > 1:
            self._exchange_early(group, assignment, self._sums)

    def backward(self, loss: Tensor, factor: float, position: int, *, is_last: bool, is_extra: bool) -> Tensor | float:
        self._require_undisturbed()
        for parameter in self._held:
            parameter.grad = None
        if self._sums and not self._show:
            if is_extra:
                self._sums.vacate()
            for bucket in self._buckets:
                bucket.filled = [False] * len(bucket.parameters)
            self._held = {}
        is_last &= self.inspect is None  # It needs the whole gradient, so the sums then begin only in `flush`.
        self._in_backward = True
        self._in_last_backward = is_last and self.overlaps
        self._factor = factor
        self._position = position
        self._delivered = set()
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
        device = self._group.device if self._group else loss.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        try:
            loss.backward()  # type: ignore[no-untyped-call]
        except BaseException:
            self._backward_failed = True
            raise
        finally:
            self._in_backward = False
        self._add_pending()
        for parameter, view in self._held.items():
            parameter.grad = view
        if self._sums and not self._show:
            filled = [bucket for bucket in self._buckets[self._launched :] if any(bucket.filled)]
            for bucket in filled:
                bucket.zero_leftovers()
            if self.inspect:
                self.inspect(position, [bucket.flat for bucket in filled])
            if not is_extra:
                self._sums.absorb(position, filled)
        if is_last:
            self._launch(self._eager)
        self._versions = [(bucket.flat, bucket.flat._version) for bucket in self._buckets if any(bucket.filled)]
        sample = [self._latest.pop().reshape(-1) for _ in range(len(self._latest))]
        return torch.cat(sample).sum(dtype=torch.float32) if sample else 0.0

    def flush(self) -> bytes:
        self._require_undisturbed()
        self._launch(self._eager)
        if self._sums and self._group:
            self._sums.advance_beside_the_device(self._group)
        self._group = None
        return sum(1 << number for number in self._touched).to_bytes(max(self._touched, default=0) // 8 + 1, "little")

    def wait_for_buckets(self, group: Group) -> Summand | None:
        if self._sums:
            self._sums.advance(group, waits=True)
        if bucket := self._held_back:
            bucket.zero_leftovers()
        return Summand(bucket.flat, bucket.memory) if bucket else None

    def reduce(self, group: Group, touched: list[bytes], factor: float) -> None:
        self._touched_by_any = functools.reduce(operator.or_, (int.from_bytes(each, "little") for each in touched))
        self._correction = factor
        buckets = [bucket for bucket, bits in list(self._with_bits())[self._eager :] if bits]
        if self._sums:
            self._sums.reduce(group, buckets)
            return
        for bucket in buckets:
            bucket.zero_leftovers()
            group.all_reduce(bucket.flat)

    def has_overflowed(self) -> bool:
        sums = [bucket.flat for bucket, bits in self._with_bits() if bits]
        return not all(flat.isfinite().all() for flat in sums if flat.dtype is torch.float16)

    def publish(self) -> bool:
        for bucket, bits in self._with_bits():
            if bits and self._correction != 1.0:
                bucket.flat.mul_(self._correction)
            for index, parameter in enumerate(bucket.parameters):
                parameter.grad = bucket.views[index] if bits >> index & 1 else None
        return bool(self._touched_by_any)

    def abandon_buckets(self) -> None:
        self._layout = None

    def close(self) -> None:
        self._group = None
        while self._hooks:
            self._hooks.pop().remove()

    def _clear(self) -> None:
        names = self._tracked.index().parameters
        for parameter in names:
            parameter.grad = None
        self._held = {}
        self._versions = []
        self._launched = 0
        self._update_buckets(names)
        self._put_hooks_last()
        for bucket in self._buckets:
            bucket.filled = [False] * len(bucket.parameters)

    def _exchange_early(self, group: Group, assignment: Assignment, sums: ExactSums) -> None:
        """The sizes of exact mode's collectives depend on buckets and shares. Unequal sizes abort the process."""
        own = self.layout_checksum, sum(map(len, assignment))
        try:
            if len(set(group.exchange("layout", own, tuple[int, int]))) == 1:
                self._eager = self._optimized
                sums.plan(self._buckets[: self._eager], is_early=True)
        except GroupBroken as error:
            group.fail(error.failure)

    def _with_bits(self) -> Iterator[tuple[Bucket, int]]:
        touched = self._touched_by_any
        for bucket in self._buckets:
            yield bucket, touched % (1 << len(bucket.parameters))
            touched >>= len(bucket.parameters)

    def _update_buckets(self, names: dict[nn.Parameter, str]) -> None:
        groups = (group for each in self._tracked.of_type(Optimizer).values() for group in each.param_groups)
        updated = {id(each) for group in groups for each in group["params"]}
        # The inner loop may unfreeze a parameter for a moment. Its bucket takes no memory unless that happens.
        takes_any = self.takes_any
        trainable = [
            each for each in names if each.requires_grad or ((takes_any or id(each) in updated) and _is_float(each))
        ]
        layout = [
            (id(each), each.shape, each.dtype, each.device, (takes_any or each.requires_grad) and id(each) in updated)
            for each in trainable
        ]
        if (layout, self.is_link_slow) == self._layout:
            return
        self.close()
        self._layout, self._sums = (layout, self.is_link_slow), None  # The old sums' memory is needed for the new.
        specs = [ParameterSpec(*entry[1:]) for entry in layout]
        plan = plan_buckets(specs, tapers=self.is_link_slow)
        optimized = sum(specs[indices[0]].is_optimized for indices in plan)
        self._buckets = [Bucket([trainable[index] for index in indices]) for indices in plan]
        if optimized and not self._exact:
            last = self._buckets[optimized - 1]
            last.spare = _SLOTS if last.parameters[0].is_cpu and last.parameters[0].is_floating_point() else 0
        contents = [[(names[each], each.numel()) for each in bucket.parameters] for bucket in self._buckets]
        self.layout_checksum = zlib.crc32(ascii((optimized, contents)).encode())
        self._optimized = optimized
        if self._exact:
            self._sums = ExactSums(self._buckets, self._max_partial_sums)
            self._sums.reserve(self._buckets[:optimized] or self._buckets)
        for bucket_index, bucket in enumerate(self._buckets):
            for index, parameter in enumerate(bucket.parameters):
                hook = functools.partial(self._take_gradient, len(self._hooks), bucket_index, index, names[parameter])
                requires_grad = parameter.requires_grad
                self._hooks.append(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
                parameter.requires_grad_(requires_grad)

    def _put_hooks_last(self) -> None:
        """A hook that the script has added since must still get the gradient before it goes into the bucket."""
        for handle in self._hooks:
            if (hooks := handle.hooks_dict_ref()) and len(hooks) > 1:
                hooks[handle.id] = hooks.pop(handle.id)

    def _take_gradient(self, number: int, bucket_index: int, index: int, name: str, parameter: nn.Parameter) -> None:
        if self._group is None and self.refusal:
            raise UsageError(self.refusal)
        if self._group is None or (gradient := parameter.grad) is None:
            return
        if not self._in_backward:
            raise UsageError(NOT_STEP_BACKWARD)
        if gradient.is_sparse:
            raise UsageError(SPARSE.format(name))
        parameter.grad = None
        if bucket_index < self._launched and self._group.size > 1:
            self.has_late_gradient = True  # A collective has the bucket, and the pass will be done again.
            return
        with self._on_own_stream(gradient):
            if self._show:
                self._show(name, gradient)
            else:
                self._collect(self._group, number, self._buckets[bucket_index], index, gradient.detach())

    def _on_own_stream(self, gradient: Tensor) -> AbstractContextManager[object]:
        """A hook runs on the stream that first used its parameter, which for a branch of the model may be another."""
        own = self._stream
        if own is None or gradient.device != own.device or (other := torch.cuda.current_stream(own.device)) == own:
            return nullcontext()
        own.wait_stream(other)
        gradient.record_stream(own)
        return torch.cuda.stream(own)

    def _collect(self, group: Group, number: int, bucket: Bucket, index: int, gradient: Tensor) -> None:
        self._add(bucket, index, gradient)
        self._touched.add(number)
        if gradient.numel() <= _SMALL and gradient.is_floating_point() and gradient.device == group.device:
            self._latest.append(gradient)
        if self._in_last_backward and number not in self._delivered:
            self._delivered.add(number)
            bucket.awaited -= 1
            while self._launched < self._eager and not self._buckets[self._launched].awaited:
                self._launch(self._launched + 1)
            if self._sums and self._launched:
                self._sums.advance(group)

    def _add(self, bucket: Bucket, index: int, gradient: Tensor) -> None:
        """On a GPU many gradients are added together, which saves launches."""
        parameter = bucket.parameters[index]
        view = bucket.views[index]
        self._held[parameter] = view
        if view.is_cpu and bucket.filled[index]:
            view.add_(gradient, alpha=self._factor)
        elif view.is_cpu:
            torch.mul(gradient, self._factor, out=view)
        else:
            if not any(bucket.filled):
                bucket.flat.zero_()
            if parameter in self._pending or self._pending_bytes >= _MAX_PENDING_BYTES:
                self._add_pending()
            self._pending[parameter] = gradient
            self._pending_bytes += view.nbytes
        bucket.filled[index] = True

    def _add_pending(self) -> None:
        kinds: dict[object, list[nn.Parameter]] = {}
        for parameter in self._pending:
            kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        for alike in kinds.values():
            add_all([self._held[each] for each in alike], [self._pending[each] for each in alike], self._factor)
        self._pending = {}
        self._pending_bytes = 0

    def _launch(self, count: int) -> None:
        while self._group is not None and self._launched < count:
            self._add_pending()
            bucket = self._buckets[self._launched]
            self._launched += 1
            if bucket.spare and self._group.size > 1:
                self._held_back = bucket
                continue
            if self._sums is None:
                bucket.zero_leftovers()
                self._group.all_reduce(bucket.flat.data)  # `.data` spares the version for `_require_undisturbed`.
                continue
            if self._in_backward:
                self._sums.absorb(self._position, [bucket])
            self._sums.release(bucket)
            self._sums.advance(self._group)

    def _require_undisturbed(self) -> None:
        if self._backward_failed:
            raise UsageError(CAUGHT_IN_BACKWARD)
        cleared = any(parameter.grad is not view for parameter, view in self._held.items())
        if cleared or any(tensor._version != version for tensor, version in self._versions):
            raise UsageError(
                Message(
                    "changed-gradients",
                    "gradients were cleared or changed inside {inner_loop}, where they accumulate",
                    "Remove zero_grad(), which reknit does for you, and clip or unscale after {inner_loop}",
                )
            )


def _is_float(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()
