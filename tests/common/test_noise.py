import math

import numpy as np
import pytest
from scipy import stats

from dopafed_common.privacy import noise
from dopafed_common.privacy.noise import Stream, discrete_gaussian, largest_sample, poisson_sample


def pinned(number=0):
    return Stream(number.to_bytes(32))


def chance_of_fit(samples, variance):
    reach = int(3.5 * math.sqrt(variance)) + 1
    support = np.arange(-20 * reach, 20 * reach + 1)
    density = np.exp(-(support**2) / (2 * variance))
    expected = np.bincount(support.clip(-reach, reach) + reach, weights=density) / density.sum()
    seen = np.bincount(samples.clip(-reach, reach) + reach, minlength=len(expected))
    return stats.chisquare(seen, expected * len(samples)).pvalue


@pytest.mark.parametrize("variance", [1, 7, 1000, 70_000])
def test_every_integer_has_its_exact_probability(variance):
    assert chance_of_fit(discrete_gaussian(variance, 4_000_000, pinned()), variance) > 1e-3


def test_the_density_falls_within_a_bin():
    """A table alone would be flat in each bin. That is too slight for the test above to see."""
    variance, width = 2**60, noise._table(2**60).width
    magnitudes = np.abs(discrete_gaussian(variance, 8_000_000, pinned()))
    lean = ((magnitudes % width) / width - 0.5).mean()
    assert lean == pytest.approx(-math.sqrt(2 / math.pi) * width / 2**30 / 12, rel=0.2)


def test_the_precise_decision_agrees_with_floating_point(monkeypatch):
    monkeypatch.setattr(noise, "_propose", _with_margin(noise._propose, 0.9))
    assert chance_of_fit(discrete_gaussian(5000, 30_000, pinned()), 5000) > 1e-3


@pytest.mark.parametrize(("lead", "kept"), [(-1, True), (1, False)])
def test_the_precise_decision_turns_at_the_density(lead, kept):
    turning_point = int(math.exp(-0.5) * 3 / 4 * 2**32)
    assert noise._keep_precisely(10**9, 10**18, 3, 4, turning_point + lead, pinned()) is kept


def _with_margin(propose, margin):
    def widened(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(noise, "_MARGIN", margin)
            return propose(*arguments)

    return widened


@pytest.mark.parametrize("variance", [10**15, 2**96])
def test_large_noise_is_gaussian_down_to_its_last_bits(variance):
    samples = discrete_gaussian(variance, 1_000_000, pinned())
    assert stats.kstest(samples / math.sqrt(variance), "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(samples % 256)).pvalue > 1e-3
    assert 4 * math.sqrt(variance) < np.abs(samples).max() <= largest_sample(variance)


@pytest.mark.parametrize("variance", [0, -1, 2**96 + 1])
def test_no_noise_and_too_much_noise_are_refused(variance):
    with pytest.raises(ValueError, match="range"):
        discrete_gaussian(variance, 1, pinned())


def test_poisson_batches_have_binomial_sizes():
    sizes = [len(poisson_sample(200, 0.1, pinned(number))) for number in range(5000)]
    assert np.mean(sizes) == pytest.approx(20, rel=0.02)
    assert np.var(sizes) == pytest.approx(18, rel=0.08)
