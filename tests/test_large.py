"""Large single fits, whose X is read in place and whose start comes from a subsample."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxglm
from jaxglm import Status

from simulate import assert_same_fit, problem, quiet_fit

X, y = problem("poisson", n=110_001, p=20)


def assert_optimal(fit, X, y):
    """A Newton step in NumPy goes nowhere, and gives the same errors."""
    design = np.column_stack([np.ones(len(X)), X])
    mu = np.exp(design @ fit.coef)
    cov = np.linalg.inv((design.T * mu) @ design)
    assert_allclose(cov @ ((y - mu) @ design) / fit.se, 0, atol=1e-6)
    assert_allclose(fit.se, np.sqrt(np.diag(cov)), rtol=1e-7)


@pytest.mark.parametrize("order", "CF")
def test_a_mapped_matrix_in_either_order(order, tmp_path):
    np.save(tmp_path / "X.npy", np.asarray(X, order=order))
    assert_optimal(jaxglm.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y, "poisson"), X, y)


def test_the_address_of_a_matrix_causes_no_new_compilation(compiled):
    memory = np.frombuffer(mmap.mmap(-1, X.nbytes + 64))
    for start in range(8):
        moved = memory[start:][: X.size].reshape(X.shape)
        moved[:] = X
        compiled.clear()
        assert_optimal(jaxglm.fit(moved, y, "poisson"), X, y)
        assert start == 0 or compiled == []


def test_sorted_rows_and_a_column_that_a_subsample_misses():
    order = np.argsort(y)
    rare = X[order]
    rare[:, 0] = np.arange(len(y)) >= len(y) - 3
    assert_optimal(jaxglm.fit(rare, y[order], "poisson"), rare, y[order])


def test_aliasing_and_separation_are_still_found():
    hard = X.copy()
    hard[:, 0], hard[:, -1] = (y == 0) & (X[:, 0] > 2), X[:, 1] - X[:, 2]
    fit, kept = quiet_fit(hard, y, "poisson"), hard[:, 0] == 0
    assert fit.status is Status.SEPARATED
    assert [*np.flatnonzero(fit.diverged), *np.flatnonzero(fit.aliased)] == [1, 20]
    finite = np.r_[0, 2:20]
    assert_optimal(
        fit._replace(coef=fit.coef[finite], se=fit.se[finite]), hard[kept, 1:-1], y[kept]
    )


def test_hundreds_of_columns():
    X, y = problem("poisson", n=3000, p=300)
    assert_optimal(jaxglm.fit(X, y, "poisson"), X, y)


def test_sparse_responses_in_a_small_batch():
    X, Y = problem("poisson", n=30, k=5)
    assert_same_fit(jaxglm.fit(X, sparse.csr_array(Y), "poisson"), jaxglm.fit(X, Y, "poisson"))


def test_a_model_from_a_sparse_matrix_equals_the_dense_one():
    thin = np.where(X > 1.2, X, 0)
    models = [jaxglm.Model.from_arrays(x, y, "poisson") for x in (sparse.csr_array(thin), thin)]
    assert_allclose(*(model.robust("HC3").table() for model in models), rtol=1e-7, atol=1e-12)
