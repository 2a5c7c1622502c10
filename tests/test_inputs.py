"""Arrays as users hold them, and errors that name their cause."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import FitWarning, Status

from simulate import assert_same_fit, problem

X, y = problem("poisson", n=12, p=2)


def changed(values, at, value):
    values = np.array(values)
    values[at] = value
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:, 0]}, r"`X` must have shape \(n, p\).*X\[:, None\]"),
        ({"X": X[:0], "y": y[:0]}, "empty"),
        ({"X": X[:, :0], "intercept": False}, "nothing to fit"),
        ({"X": X.astype(str)}, "`X` must hold real numbers, not text"),
        ({"X": X + 1j}, "complex"),
        ({"X": [[1, 2], [3]]}, "`X` must be an array of numbers"),
        ({"X": changed(X, (4, 1), np.inf)}, "`X` must be finite.*row 4, column 1"),
        ({"y": y[:5]}, r"`y` must have shape \(12,\)"),
        ({"y": np.empty((12, 0))}, "no responses"),
        ({"y": changed(y, 3, np.nan)}, "`y` must be finite, not NaN.*row 3"),
        ({"y": np.ma.masked_array(y, np.arange(12) == 2)}, "NaN.*row 2"),
        ({"y": [None, *y[1:]]}, "NaN.*row 0"),
        ({"y": changed(y + 1, 7, 0), "family": "gamma"}, "`y` must be positive.*row 7"),
        ({"y": y + 2, "family": "binomial"}, "between 0 and 1.*`trials`"),
        ({"y": y * 0, "family": jaxglm.Tweedie(2.5)}, "nor zero"),
        ({"weights": changed(y, 6, -2)}, "`weights` must not be negative.*row 6"),
        ({"freq_weights": y * 0}, "no rows to fit"),
        ({"y": np.c_[y, y], "offset": changed(y, 1, np.nan)}, "`offset` must be finite.*row 1"),
        ({"y": np.c_[y, y], "weights": np.ones((12, 3))}, "`y` has 2, `weights` has 3"),
        ({"trials": y}, "`trials` is for binomial"),
        ({"start": [0, 0]}, r"`start` must have shape \(3,\)"),
        ({"start": [0, 0, np.nan]}, "`start` must be finite"),
        ({"family": "poison"}, "Unknown family 'poison'.*poisson"),
        ({"family": jaxglm.NegativeBinomial([1, 2])}, "one value per response"),
        ({"link": "logistic"}, "Unknown link 'logistic'.*logit"),
        ({"link": "logit"}, "does not suit the poisson family"),
        ({"dtype": "float16"}, "float32 or float64"),
    ],
)
def test_error_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.fit(**{"X": X, "y": y, "family": "poisson"} | change)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxglm.Tweedie(0.5), "at least 1"),
        (lambda: jaxglm.NegativeBinomial(-1), "positive"),
        (lambda: jaxglm.NegativeBinomial(method="moments"), "cox_reid"),
        (lambda: jaxglm.Link.power(np.nan), "finite"),
        (lambda: jaxglm.Fisher(max_iter=0), "max_iter"),
        (lambda: jaxglm.Fisher(tol=-1), "tol"),
    ],
)
def test_invalid_parameter(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_any_numeric_array_gives_the_same_fit():
    counts, flags = y.astype(int), X > 0
    wanted = jaxglm.fit(flags.astype(float), y, "poisson")
    frozen = np.asfortranarray(flags.astype(float))
    frozen.flags.writeable = False
    for design, response in [
        (flags, counts.astype(np.uint8)),
        (flags.astype(np.float16), counts.astype(">i4")),
        (frozen, np.repeat(y, 2)[::2]),
        (flags.tolist(), tuple(counts)),
        (pd.DataFrame(flags).astype({0: "Int64"}), pd.Series(counts, dtype="Int32")),
    ]:
        assert_same_fit(jaxglm.fit(design, response, "POISSON", link="Log"), wanted)


def test_one_row_and_no_predictors():
    assert_allclose(jaxglm.fit(np.empty((12, 0)), y, "poisson").coef, [np.log(y.mean())])
    with pytest.warns(FitWarning, match="Aliased.*column 0 of X, column 1 of X"):
        fit = jaxglm.fit(X[:1], [4], "poisson")
    assert_allclose([fit.coef, fit.se], [[np.log(4), 0, 0], [0.5, np.nan, np.nan]])


def test_running_out_of_iterations_is_reported():
    with pytest.warns(FitWarning, match="did not converge.*max_iter"):
        fit = jaxglm.fit(X, y, "poisson", solver=jaxglm.Fisher(max_iter=1))
    assert (fit.status, fit.n_iter, fit.converged) == (Status.NOT_CONVERGED, 1, False)
    assert np.isfinite(fit.coef).all()
    assert np.isnan(fit.pvalue).all()


def test_predict():
    fit = jaxglm.fit(X, y, "poisson", offset=X[:, 0] ** 2)
    eta = fit.coef[0] + X @ fit.coef[1:] + 1
    assert_allclose(fit.predict(X, offset=np.ones(12), scale="link"), eta)
    assert_allclose(fit.predict(X, offset=1), np.exp(eta))
    assert fit.predict(X[:0], offset=0).shape == (0,)
    with pytest.raises(ValueError, match="had an offset"):
        fit.predict(X)
    with pytest.raises(ValueError, match=r"shape \(m, 2\)"):
        fit.predict(X.T, offset=0)
    with pytest.raises(ValueError, match="scale"):
        fit.predict(X, offset=0, scale="mean")


def test_fit_is_frozen_and_pickles():
    fit = jaxglm.fit(X, y, "poisson")
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None
