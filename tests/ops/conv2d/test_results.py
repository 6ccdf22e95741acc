"""`conv2d` beside torch's own. Small whole numbers have exact sums, so the two must agree bit for bit."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CPU, LAST = torch.device("cpu"), torch.channels_last


def whole_numbers(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, shape, generator=generator).to(device, dtype) for shape in shapes]


def with_gradients(convolve, tensors, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = convolve(*leaves, **options)
    return out, *torch.autograd.grad(out, leaves, *whole_numbers(out.device, out.dtype, out.shape))


def assert_is_torchs(convolve, tensors, **options):
    found = with_gradients(convolve, tensors, **options)
    exact = with_gradients(functional.conv2d, [tensor.cpu().double() for tensor in tensors], **options)
    for name, got, wanted in zip(("out", "dx", "dweight", "dbias"), found, exact, strict=False):
        assert torch.equal(got.cpu(), wanted.to(tensors[0].dtype)), (name, options)


def drawn(seed, device):
    dice = random.Random(seed)
    kernel, stride, padding, dilation = ([dice.randint(low, low + 2) for _ in "hw"] for low in (1, 1, 0, 1))
    groups, channels, outputs = dice.choice([(1, 3, 8), (1, 8, 9), (2, 8, 8), (2, 3, 5), (9, 1, 1), (3, 1, 2)])
    size = [(taps - 1) * hop + dice.randint(1, 5) for taps, hop in zip(kernel, dilation, strict=True)]
    shapes = (2, groups * channels, *size), (groups * outputs, channels, *kernel), (groups * outputs,)
    tensors = whole_numbers(device, dice.choice((torch.bfloat16, torch.float16, torch.float32)), *shapes)
    tensors[:2] = (each.contiguous(memory_format=LAST) if dice.random() < 0.5 else each for each in tensors[:2])
    if dice.random() < 0.25:
        stride, padding = 1, dice.choice(("same", "valid"))
    return tensors[: dice.randint(2, 3)], {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def test_random_calls_on_a_cpu(cpu):
    for seed in range(100):
        tensors, options = drawn(seed, CPU)
        assert_is_torchs(cpu.conv2d, tensors, **options)


@pytest.mark.on_device
def test_random_calls_in_the_kernels(k, device):
    for seed in range(200 if device.type == "cuda" else 3):
        tensors, options = drawn(seed, device)
        assert_is_torchs(k.conv2d, tensors, **options)


@pytest.mark.parametrize("formats", [*itertools.product((torch.contiguous_format, LAST), repeat=2)], ids=str)
def test_the_result_has_torchs_layout_and_may_be_changed_in_place(cpu, formats):
    for channels, side, taps in itertools.product((1, 4), (1, 5), (1, 3)):
        shapes = (2, channels, side, side), (6, channels, taps, taps)
        x, weight = (torch.ones(shape).to(memory_format=each) for shape, each in zip(shapes, formats, strict=True))
        found, wanted = cpu.conv2d(x, weight.requires_grad_(), padding=2), functional.conv2d(x, weight, padding=2)
        assert found.stride() == wanted.stride(), shapes
        assert torch.equal(*(torch.autograd.grad(each.relu_().sum(), weight)[0] for each in (found, wanted)))


def test_an_image_has_the_same_bits_alone_on_a_cpu(cpu):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((17, 32, 9, 9), (48, 32, 3, 3)))
    assert torch.equal(cpu.conv2d(x.contiguous(memory_format=LAST), weight)[5], cpu.conv2d(x[5], weight))


@pytest.mark.on_device
def test_an_empty_batch_launches_nothing_and_has_zero_gradients(k, device):
    with k.record_launches() as launches:
        assert_is_torchs(k.conv2d, whole_numbers(device, torch.float32, (0, 3, 4, 4), (5, 3, 2, 2), (5,)))
    assert launches == []


def steps(k, call):
    with k.record_launches() as launches:
        call()
    return [launch.route.split(".")[1] for launch in launches]


@pytest.mark.parametrize(
    ("channels", "options", "view", "packs"),
    [
        (16, {"padding": 1}, lambda x: x, 0),
        (16, {}, lambda x: x[:, 8:], 0),
        (16, {}, lambda x: x[:, :, 1:], 1),
        (16, {}, lambda x: x.contiguous(), 1),
        (3, {"stride": 8}, lambda x: x, 0),
        (3, {"stride": 4}, lambda x: x, 1),
    ],
)
def test_channels_last_and_patches_are_read_in_place(k, driver, channels, options, view, packs):
    x = view(torch.ones(2, channels, 16, 16, dtype=torch.bfloat16).to(memory_format=LAST))
    weight = torch.ones(8, x.shape[1], 8, 8, dtype=torch.bfloat16).to(memory_format=LAST)
    for _ in range(3):  # planned, recorded and replayed
        assert steps(k, lambda: k.conv2d(x, weight, **options)) == ["pack"] * packs + ["product"]


def test_only_the_gradients_that_are_needed_are_computed(k, driver):
    x, weight = (torch.ones(8, 8, side, side, dtype=torch.bfloat16).to(memory_format=LAST) for side in (5, 3))
    out = k.conv2d(x, weight.requires_grad_())
    assert steps(k, lambda: out.backward(torch.ones_like(out))) == ["filters", "totals"]


def test_autocast_converts_every_tensor(cpu):
    x, weight, bias = whole_numbers(CPU, torch.float32, (2, 3, 4, 4), (5, 3, 2, 2), (5,))
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = (each.conv2d(x.bfloat16(), weight.requires_grad_(), bias) for each in (cpu, functional))
    assert found.dtype == torch.bfloat16 and torch.equal(found, wanted)
    assert torch.autograd.grad(found.sum(), weight)[0].dtype == torch.float32


def test_one_compiled_graph_serves_every_batch_and_size(cpu):
    torch.compiler.reset()
    compiled = torch.compile(cpu.conv2d, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (batch, side) in enumerate(((2, 11), (7, 13))):
        x, *others = whole_numbers(CPU, torch.float32, (batch, 4, side, 2 * side), (6, 4, 3, 5), (6,))
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            assert_is_torchs(compiled, [x.to(memory_format=LAST), *others], stride=2, padding=(1, 0))


@pytest.mark.on_device
def test_override_torch_serves_convolutions_only_on_request(k, device):
    tensors = whole_numbers(device, torch.bfloat16, (1, 8, 3, 3), (8, 8, 2, 2), (8,))
    with k.override_torch():
        assert steps(k, lambda: functional.conv2d(*tensors)) == []
        with k.override_torch(conv2d=True), k.override_torch(strict=True):
            with k.record_launches() as launches:
                found = with_gradients(functional.conv2d, tensors, padding=(0, 1))
            assert steps(k, lambda: functional.conv_transpose2d(*tensors)) == []
            assert steps(k, lambda: functional.conv1d(tensors[0][:, :, 0], tensors[1][:, :, 0])) == []
            with pytest.raises(ValueError, match=r"^input has 8 channels"):
                functional.conv2d(tensors[0], tensors[1][:, :4])
        assert steps(k, lambda: functional.conv2d(*tensors)) == []
    names = [launch.route.split(".")[1] for launch in launches]
    assert (names.count("product"), names.count("filters")) == (2, 2)
    for got, wanted in zip(found, with_gradients(functional.conv2d, tensors, padding=(0, 1)), strict=True):
        assert torch.equal(got, wanted) and got.stride() == wanted.stride()


@pytest.mark.on_device
def test_override_torch_gives_a_second_derivative_and_declines_float64(k, device):
    def penalty_gradient():
        x, weight = (each.requires_grad_() for each in whole_numbers(device, torch.float32, (1, 2, 2, 3), (2, 2, 1, 2)))
        (dx,) = torch.autograd.grad(functional.conv2d(x, weight).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), weight)[0]

    wanted, wide = penalty_gradient(), torch.ones(1, 1, 1, 1, dtype=torch.float64, device=device)
    with k.override_torch(conv2d=True, strict=True):
        assert torch.equal(penalty_gradient(), wanted)
        with pytest.raises(ValueError, match=r"cannot serve conv2d in torch\.float64"):
            functional.conv2d(wide, wide)
    with k.override_torch(conv2d=True), pytest.warns(UserWarning, match="cannot serve conv2d"):
        assert functional.conv2d(wide, wide).item() == 1
