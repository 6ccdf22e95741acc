"""The part of benchmarks/conv2d.py that needs no GPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.conv2d import RESNET, Layer, check, step


def test_the_layers_are_those_of_resnet_50():
    from transformers import ResNetConfig, ResNetModel

    seen = set()

    def note(layer, inputs):
        seen.add(
            Layer(inputs[0].shape[2], layer.in_channels, layer.out_channels, layer.kernel_size[0], layer.stride[0])
        )

    with torch.device("meta"):
        model = ResNetModel(ResNetConfig()).eval()
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_pre_hook(note)
        model(torch.empty(1, 3, 224, 224))
    assert seen == set(RESNET) and len(seen) == len(RESNET)


@pytest.mark.parametrize("layer", [Layer(8, 8, 16, 3, 2), Layer(8, 3, 16, 4, 4)], ids=str)
def test_a_wrong_result_is_not_timed(cpu, layer):
    layer = replace(layer, batch=2, backward=True)
    results = step(cpu.conv2d, layer, tensors := layer.inputs(torch.device("cpu")))
    check(results, layer, tensors)
    for place, result in enumerate(results):
        with pytest.raises(AssertionError, match="off by"):
            check([*results[:place], 1.1 * result, *results[place + 1 :]], layer, tensors)
