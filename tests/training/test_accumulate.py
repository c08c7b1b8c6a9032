import contextlib
import gc
import warnings
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.platforms import needs
from voxfeed.batching.collate import collate
from voxfeed.batching.ragged import Ragged
from voxfeed.errors import UsageError
from voxfeed.training.accumulate import accumulate


def problem(count):
    torch.manual_seed(count)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    return model, [torch.randn(count, 3).double(), torch.randn(count, 1).double()]


def error_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def whole(model, loss):
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def assert_matches(model, loss, expected, times=1):
    torch.testing.assert_close(loss, expected[0])
    torch.testing.assert_close([p.grad for p in model.parameters()], [times * g for g in expected[1]])
    assert not loss.requires_grad


def cuda_failure(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def mps_failure(*_):
    raise RuntimeError("MPS backend out of memory (MPS allocated: 17.0 GB)")


def cpu_failure(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


@given(st.integers(1, 9), st.integers(1, 10) | st.just("auto"))
def test_adds_the_whole_batch_s_gradient(count, size):
    model, batch = problem(count)
    expected = whole(model, error_of(model, batch))
    for times in (1, 2):
        assert_matches(model, accumulate(lambda part: error_of(model, part), batch, size), expected, times)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_lists_and_nested_fields_stay_with_their_samples(count):
    def sample(n):
        row = torch.full((count, 4), n)
        return {"n": n, "name": str(n), "boxes": row, "corner": (n, n + 1, n + 2), "pair": (row, {"text": str(n)})}

    def batch_of(numbers):
        return collate([sample(n) for n in numbers], numbers, Ragged({"boxes": "list"}))[0] | {"epoch": 3}

    parts, weight = [], torch.ones((), requires_grad=True)
    accumulate(lambda part: parts.append(part) or weight * 1, batch_of(range(count)), 1)
    assert repr(parts) == repr([batch_of([n]) for n in range(count)])


@pytest.mark.parametrize("wrap", [lambda a, b: (a, b), lambda a, b: [tuple(a), tuple(b)], lambda a, b: {0: a, 1: b}])
def test_a_detector_s_batch_of_lists(wrap):
    images = [torch.full((3, n + 1), float(n)) for n in range(3)]
    targets = [{"boxes": torch.full((n, 4), n)} for n in range(3)]
    parts, weight = [], torch.ones((), requires_grad=True)
    accumulate(lambda part: parts.append(part) or weight * 1, wrap(images, targets), 2)
    assert repr(parts) == repr([wrap(images[:2], targets[:2]), wrap(images[2:], targets[2:])])


@pytest.mark.parametrize("fail", [cuda_failure, mps_failure, cpu_failure])
@pytest.mark.parametrize("where", ["forward", "backward", "checkpointed"])
@pytest.mark.parametrize("earlier", [0, 1])
def test_auto_counts_each_sample_once(fail, where, earlier):
    model, batch = problem(7)
    batch.append(torch.arange(7))
    expected = whole(model, error_of(model, batch))
    for _ in range(earlier):
        error_of(model, batch).backward()
    sizes = []

    def step():
        def loss_fn(part):
            x, y, numbers = part
            sizes.append(len(x))
            hidden = model[0](x)
            if len(x) > 4 or (len(x) > 2 and 6 in numbers):  # The second part fails after the first one has worked.
                fail() if where == "forward" else hidden.register_hook(fail)
            out = checkpoint(model[1:], hidden, use_reentrant=True) if where == "checkpointed" else model[1:](hidden)
            return nn.functional.mse_loss(out, y)

        return accumulate(loss_fn, batch, "auto")

    assert_matches(model, step(), expected, earlier + 1)
    assert sizes[:4] == [7, 4, 3, 2]
    sizes.clear()
    assert_matches(model, step(), expected, earlier + 2)
    assert sizes == [2, 2, 2, 1]


def test_weights_behind_nested_checkpoints_count_once_in_a_program_that_froze_its_objects():
    model, batch = problem(4)
    expected = whole(model, error_of(model, batch))
    gc.freeze()

    def inner(hidden):
        return checkpoint(model[1:], hidden * 1, use_reentrant=True), None

    def loss_fn(part):
        hidden = model[0](part[0])
        if len(hidden) > 2:
            hidden.register_hook(cuda_failure)
        return nn.functional.mse_loss(checkpoint(inner, hidden, use_reentrant=True)[0], part[1])

    with warnings.catch_warnings(action="ignore"):  # an inner checkpoint first runs without gradients
        assert_matches(model, accumulate(loss_fn, batch, "auto"), expected)


def test_auto_keeps_no_activation_of_a_checkpoint_past_its_part():
    model, batch = problem(4)
    inputs, alive = [], []

    def tail(hidden):
        inputs.append(weakref.ref(hidden))
        return model[1:](hidden)

    def loss_fn(part):
        alive.extend(each for each in inputs if each() is not None)
        hidden = cuda_failure() if len(part[0]) > 1 else model[0](part[0])
        return checkpoint(tail, hidden, use_reentrant=True).mean()

    accumulate(loss_fn, batch, "auto")
    assert len(inputs) == 8 and not alive


def test_one_sample_too_large_leaves_the_gradients_as_they_were():
    model, batch = problem(2)

    def loss_fn(part):
        return cuda_failure() if part[1][-1] == batch[1][-1] else error_of(model, part)

    with pytest.raises(torch.cuda.OutOfMemoryError, match="on one sample"):
        accumulate(loss_fn, batch, "auto")
    assert all(p.grad is None for p in model.parameters())


def test_other_errors_and_fixed_sizes_are_not_retried():
    calls = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        accumulate(lambda part: calls.append(len(part)) or part + torch.ones(3), torch.ones(4), "auto")
    with pytest.raises(torch.cuda.OutOfMemoryError):
        accumulate(lambda part: calls.append(len(part)) or cuda_failure(), torch.ones(4), 2)
    assert calls == [4, 2]


def test_a_scaler_scales_the_gradient_and_not_the_loss():
    model, batch = problem(5)
    expected = whole(model, error_of(model, batch))
    loss = accumulate(lambda part: error_of(model, part), batch, 2, torch.amp.GradScaler("cpu", init_scale=8))
    assert_matches(model, loss, expected, 8)


@pytest.mark.parametrize(
    ("loss_fn", "batch", "size", "message"),
    [
        (torch.sum, torch.ones(4), 0, "size=0"),
        (torch.sum, torch.ones(4), 1.5, "size=1.5"),
        (torch.sum, torch.ones(0), 1, "no samples"),
        (torch.sum, {"epoch": 1}, 1, "Cannot tell"),
        (torch.sum, [torch.ones(2), torch.ones(3)], 1, r"batch\[1\] has length 3"),
        (torch.sum, torch.ones(4), 2, "no gradient"),
        (torch.abs, torch.ones(4), 2, r"shape \(2,\)"),
    ],
)
def test_misuse(loss_fn, batch, size, message):
    with pytest.raises(UsageError, match=message):
        accumulate(loss_fn, batch, size)


@pytest.mark.cuda
def test_auto_on_a_real_gpu():
    model, batch = problem(4)
    model, batch = model.cuda(), [tensor.cuda() for tensor in batch]
    expected = whole(model, error_of(model, batch))

    def loss_fn(part):
        torch.empty(1 << 42 if len(part[0]) > 1 else 1, dtype=torch.uint8, device="cuda")
        return error_of(model, part)

    assert_matches(model, accumulate(loss_fn, batch, "auto"), expected)


@pytest.mark.parametrize(
    ("message", "halves"),
    [
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", True),
        ("Unable to find a valid cuDNN algorithm to run convolution", True),
        ("FIND was unable to find an engine to execute this computation after trying 0 plans.", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_cudnn_s_ways_of_running_out_of_memory(message, halves):
    (model, batch), sizes = problem(4), []

    def loss(part):
        sizes.append(len(part[0]))
        if len(part[0]) > 2:
            raise RuntimeError(message)
        return error_of(model, part)

    with contextlib.nullcontext() if halves else pytest.raises(RuntimeError, match=message):
        accumulate(loss, batch, "auto")
    assert sizes == ([4, 2, 2] if halves else [4])


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@needs("torch's HashStore")
@pytest.mark.parametrize("size", [2, 7, "auto"])
def test_gradients_are_exchanged_once_and_only_when_whole(one_rank, size):
    (model, batch), exchanged = problem(7), []
    expected = whole(model, error_of(model, batch))
    parts = nn.ModuleDict({"net": nn.parallel.DistributedDataParallel(model)})

    def exchange(state, bucket):
        exchanged.append(bucket.buffer().sum())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def loss(part):
        return cuda_failure() if size == "auto" and len(part[0]) > 3 else error_of(parts["net"], part)

    parts["net"].register_comm_hook(None, exchange)
    assert_matches(model, accumulate(loss, batch, size), expected)
    torch.testing.assert_close(exchanged, [sum(gradient.sum() for gradient in expected[1])])
    assert parts["net"].require_backward_grad_sync
