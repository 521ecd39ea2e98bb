"""Other people's packages on the stand-in. `nox -s programs` installs them, and runs this file."""

import pytest
import torch
from fvcore.nn import FlopCountAnalysis
from transformers import DinatConfig, DinatModel
from transformers.models.dinat import modeling_dinat

import natten
from natten.flops import add_natten_handle, get_flops

from . import dense


def dense_attention(self, hidden_states, output_attentions=False):
    """Stands in for the forward pass of the model's attention, with its parameters."""
    maps = (
        project(hidden_states).unflatten(-1, (self.num_attention_heads, -1))
        for project in (self.query, self.key, self.value)
    )
    return (dense.attention(*maps, self.kernel_size, rpb=self.rpb, dilation=self.dilation).flatten(-2),)


def test_dinat(device, monkeypatch):
    config = DinatConfig(
        embed_dim=32, depths=[2, 2], num_heads=[1, 2], dilations=[[1, 4], [1, 2]], drop_path_rate=0
    )
    model = DinatModel(config).to(device)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, std=1 if name.endswith("rpb") else 0.2)
    images = torch.randn(
        2, 3, 120, 104, device=device
    )  # narrower than the dilated windows, so the model pads

    def step():
        out = model(images).last_hidden_state
        return out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    actual = step()
    monkeypatch.setattr(modeling_dinat.NeighborhoodAttention, "forward", dense_attention)
    expected = step()
    largest = max(x.norm() for x in expected[1:])  # the keys' biases have no gradient but rounding
    for ours, right in zip(actual, expected, strict=True):
        assert (ours - right).norm() <= 1e-4 * right.norm() + 1e-7 * largest


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("sides", [(9,), (6, 7), (3, 4, 5)])
def test_fvcore_counts_a_layer(sides, grad):
    module = getattr(natten, f"NeighborhoodAttention{len(sides)}D")(8, 2, 3, bias=True)
    x = torch.randn(2, *sides, 8)
    positions = x[..., 0].numel()
    with torch.set_grad_enabled(grad):
        assert get_flops(module, x) == positions * (4 * 8 * 8 + 2 * 3 ** len(sides) * (4 + 1 + 4))


def test_fvcore_counts_the_two_steps():
    class Steps(torch.nn.Module):
        def forward(self, x):
            return natten.functional.na2d_av(natten.functional.na2d_qk(x, x, 3), x, 3)

    x = torch.randn(1, 2, 5, 6, 4)
    assert add_natten_handle(FlopCountAnalysis(Steps(), x)).total() == 2 * 5 * 6 * 9 * (4 + 1 + 4)
