"""The plots show the figures that they claim to."""

import re

import pytest

from fastbdl import pacbayes
from fastbdl.plots import pacbayes as plots
from tests.pacbayes.problems import certify, halfspace, mlp, optimize


def test_the_layers_kls_add_up_to_the_certificates():
    prior, data = pacbayes.Prior.at_init(mlp, seed=0), halfspace()
    posterior = optimize(prior, data)
    titles = " ".join(
        axes.get_title() for axes in plots.posterior_against_prior(posterior, prior).axes
    )
    kls = [float(kl) for kl in re.findall(r"KL ([\d.]+)", titles)]
    assert len(kls) == 2
    assert sum(kls) == pytest.approx(certify(posterior, prior, data).kl, abs=0.1)


def test_noise_takes_the_error_from_zero_to_chance():
    model, x = mlp(), halfspace()[0]
    figure = plots.error_against_noise({"a": model}, (x, model(x).argmax(1)), [1e-7, 100], 400, 0)
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([0, 0.5], abs=0.07)


def test_pinsker_lies_below_the_kl_and_its_bound_above():
    (kl, pinsker), (inverse, classic, _) = (axes.lines for axes in plots.kl_against_pinsker().axes)
    assert (pinsker.get_ydata() <= kl.get_ydata()).all()
    assert (classic.get_ydata() >= inverse.get_ydata()).all()
