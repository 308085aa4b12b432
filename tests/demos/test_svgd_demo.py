import pytest
import torch

from fastbdl.datasets.sine import SINE_LIMIT
from fastbdl.demos import svgd

X = torch.linspace(-4 * SINE_LIMIT, 4 * SINE_LIMIT, 801)[:, None]


def test_writes_its_plots_and_a_row_for_each_run(tmp_path):
    table = svgd.run(tmp_path / "out", epochs=1)
    assert [row["route"] for row in table] == ["fused"] * 6
    plots = sorted((tmp_path / "out").iterdir())
    assert [path.read_bytes()[:4] for path in plots] == [b"\x89PNG"] * 2


@pytest.mark.parametrize("lengthscale", svgd.LENGTHSCALES)
@pytest.mark.parametrize(
    ("epochs", "particles"),
    [(80, 2), *(pytest.param(2000, n, marks=pytest.mark.slow) for n in svgd.PARTICLES)],
)
def test_fits_the_sine_and_is_unsure_outside(epochs, particles, lengthscale):
    rmse, std_inside, std_outside = svgd.measure(svgd.train(epochs, particles, lengthscale), X)
    assert rmse < 0.05
    assert std_outside > 10 * std_inside
