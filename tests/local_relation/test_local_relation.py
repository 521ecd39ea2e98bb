import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nearops.local_relation import LocalRelation, local_relation, modules, reference
from tests.contract.compare import assert_all_close, assert_runs_correctly

from .cases import relation


@pytest.mark.kernels
@given(
    image=st.tuples(st.integers(3, 40), st.integers(3, 40)),
    size=st.tuples(st.integers(2, 8), st.integers(1, 8)),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 4),
    depths=st.tuples(st.sampled_from([1, 1, 3]), st.integers(1, 17)),
    method=st.integers(0, 5),
)
def test_random_windows(device, image, size, stride, dilation, depths, method):
    options = {"stride": stride, "dilation": dilation, "sim_method": method, "no_define_value": -1.0}
    case = relation("random", image, size, depths, {}, groups=2, batch=1, **options)
    assert_runs_correctly(case, device)


def test_pos_weight_decides_the_window(device):
    q, k, v = torch.randn(3, 1, 2, 6, 7, device=device)
    tall, square = torch.randn(2, 5, 3, device=device), torch.randn(2, 3, 3, device=device)
    assert torch.equal(local_relation(q, k, v, tall, (3, 5), 2), local_relation(q, k, v, tall, (5, 3), 2))
    assert torch.equal(
        local_relation(q, k, v, square, 3, 2), local_relation(q, k, v, square.view(1, 2, 9), 3, 2)
    )


def test_layer(device, monkeypatch):
    layer = LocalRelation(16, (5, 3), stride=2, out_channels=10).to(device)
    x = torch.randn(2, 16, 9, 12, device=device)

    def run():
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    actual = run()
    monkeypatch.setattr(modules, "local_relation", reference.local_relation)
    assert actual[0].shape == (2, 10, 5, 6)
    assert_all_close(actual, run())
    with pytest.raises(ValueError, match="channels_per_group must divide"):
        LocalRelation(12)


def test_state_dict_format():
    shapes = {name: tuple(x.shape[:2]) for name, x in LocalRelation(16, out_channels=5).state_dict().items()}
    assert shapes == {
        **{"query.weight": (2, 16), "query.bias": (2,), "key.weight": (2, 16), "key.bias": (2,)},
        **{"prior.0.weight": (32, 2), "prior.0.bias": (32,), "prior.2.weight": (2, 32)},
        **{"proj.weight": (5, 16), "proj.bias": (5,)},
    }
