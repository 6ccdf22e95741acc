"""With real weights, `conv2d` gives torch's classes, and an image's features ignore its batch."""

import functools

import pytest
import torch
from torch.nn import functional

NAME = "microsoft/resnet-50"


def pictures():
    """A chequerboard, stripes, rings and clouds, each with colours of its own."""
    y, x = torch.meshgrid(*[torch.arange(224.0) - 112] * 2, indexing="ij")
    clouds = functional.interpolate(
        torch.randn(1, 1, 9, 9, generator=torch.Generator().manual_seed(0)), 224, mode="bicubic"
    )
    shapes = ((x / 7).sin() * (y / 7).sin()).sign(), ((x + y / 3) / 3).sin(), (x.hypot(y) / 4).sin(), clouds[0, 0]
    colours = torch.tensor([[2.0, 2.0, 2.0], [2.0, 1.0, -1.0], [-1.0, 2.0, 2.0], [1.0, 0.5, 0.2]])
    return (torch.stack(shapes)[:, None] * colours[..., None, None]).contiguous(memory_format=torch.channels_last)


def convolve(k, layer, x):
    return k.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


@pytest.mark.slow
@torch.no_grad()
def test_a_pretrained_resnet_has_torchs_classes_and_ignores_the_batch(device, request):
    from transformers import AutoModelForImageClassification

    k = request.getfixturevalue("k" if device.type == "cuda" else "cpu")
    try:
        model = AutoModelForImageClassification.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"needs {NAME} from the Hugging Face Hub: {str(error)[:100]}")
    model, images = model.to(device, memory_format=torch.channels_last), pictures().to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        theirs = model(images).logits
    # The network is unsure of some of these pictures, and bf16 may reorder classes that nearly tie.
    is_clear = theirs.topk(2).values.diff()[:, 0] < -0.5
    assert len(set(theirs.argmax(1)[is_clear].tolist())) >= 2

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.forward = functools.partial(convolve, k, layer)
    torch.testing.assert_close(model(images).logits, theirs, rtol=0, atol=1e-3)
    for dtype in (torch.float32, torch.bfloat16):
        whole, alone = (model.to(dtype).resnet(each.to(dtype)) for each in (images, images[2:3]))
        assert torch.equal(whole.last_hidden_state[2:3], alone.last_hidden_state)
        top = model.classifier(whole.pooler_output).argmax(1)
        judged = is_clear | (dtype == torch.float32)
        assert torch.equal(top[judged], theirs.argmax(1)[judged])
