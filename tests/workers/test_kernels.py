import pytest
import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from streambank.workers.model import kernels


@pytest.mark.parametrize("copy_bytes", [0, 1 << 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_differ_from_float64_only_by_rounding(dtype, copy_bytes, monkeypatch):
    monkeypatch.setattr(kernels, "COPY_BYTES", copy_bytes)
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        [torch.nn.Linear(70, 33), torch.nn.Linear(70, 70, bias=False), Conv1D(70, 70), NewGELUActivation()]
    ).to(dtype)
    inputs = [3 * torch.randn(1, rows, 140, dtype=dtype)[..., ::2] for rows in (1, 17, 1500)]
    with torch.no_grad():
        model[2].bias.normal_()
        found = [(module, x, forward(x)) for module, forward in kernels.faster_forwards(model) for x in inputs]
        assert found
        for module, x, values in found:
            exact = module.double()(x.double())
            assert values.dtype == dtype
            assert (values - exact).abs().max() <= 2 * torch.finfo(dtype).eps * max(1, 2 * exact.abs().max())


def test_modules_with_a_forward_of_their_own_are_left_alone():
    class Quantised(torch.nn.Linear):
        pass

    wrapped = torch.nn.Linear(4, 4)
    wrapped.forward = lambda x: x
    assert kernels.faster_forwards(torch.nn.Sequential(Quantised(4, 4), wrapped)) == []


def test_a_torch_without_the_private_operators_keeps_its_own_linear_layers(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), NewGELUActivation())
    assert [module for module, _ in kernels.faster_forwards(model)] == [model[1]]
