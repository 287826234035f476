import numpy as np
import pytest
import torch as th
from sb3_contrib.common.utils import quantile_huber_loss

from sb3_shapefix.training.losses.quantile_huber import quantile_huber


def test_by_hand():
    # One quantile, at level 1/2: errors of -3, -0.5 and 2 cost 2.5, 0.125 and 1.5, and have slopes 1, 0.5 and -1.
    loss, grad = quantile_huber(np.float32([[[1]]]), np.float32([[-2, 0.5, 3]]))
    assert (loss, grad.item()) == (4.125 / 2, 0.5 / 2)


@pytest.mark.parametrize(("centre", "spread"), [(0, 0.1), (0, 2), (-3e4, 1), (0, 1e9), (5, 0)])
def test_it_is_upstreams(centre, spread):
    rng = np.random.default_rng(0)
    quantiles, targets = (np.float32(rng.normal(centre, spread, shape)) for shape in ((2, 5, 7), (5, 11)))
    loss, grad = quantile_huber(quantiles, np.sort(targets))
    leaf = th.tensor(quantiles, dtype=th.float64, requires_grad=True)
    expected = quantile_huber_loss(leaf.swapaxes(0, 1), th.tensor(targets)[:, None], sum_over_quantiles=False) * 770
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    np.testing.assert_allclose(grad, leaf.grad, atol=1e-5)
