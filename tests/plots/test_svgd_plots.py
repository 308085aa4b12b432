import pytest
import torch

from fastbdl import Fit, Particles, plots


def test_bands_draw_the_mean_in_order_of_x_and_an_interval_with_the_noise():
    lines = torch.tensor([[1.0, 0.0], [3.0, 0.0]])
    fit = Fit(Particles.from_flat(torch.nn.Linear(1, 1), lines), noise_std=torch.ones(2))
    (ax,) = plots.predictive_bands(fit, torch.tensor([[1.0], [0.0]])).axes
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 2]]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(-1.96, abs=0.01)


def test_a_cloud_draws_the_chosen_columns():
    x = torch.arange(6.0).view(2, 3)
    (ax,) = plots.particle_cloud(x, columns=(2, 0)).axes
    assert ax.collections[0].get_offsets().tolist() == [[2, 0], [5, 3]]
    with pytest.raises(ValueError, match="d = 2"):
        plots.particle_cloud(x, lambda x: x.sum(1))
