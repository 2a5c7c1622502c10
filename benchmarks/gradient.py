"""Fits in float64 under a caller's grad and vmap, and the optax solver."""

from functools import partial
from operator import attrgetter

import numpy as np

from benchmarks import peers
from benchmarks.data import Job, simulate
from benchmarks.harness import Contender, Suite


def timed(coefficients, job, differentiate=True):
    """The sum of squared coefficients over a caller's vmap, and its gradient in X."""
    import jax

    jax.config.update("jax_enable_x64", True)
    X, Y = jax.device_put(simulate(job))
    fit = coefficients(job)

    def loss(X, Y):
        coef = fit(X, Y[:, 0]) if job.k == 1 else jax.vmap(fit, (None, 1))(X, Y)
        return (coef**2).sum()

    if not differentiate:
        forward = jax.jit(loss)
        return lambda: {"value": np.asarray(forward(X, Y))[None]}
    both = jax.jit(jax.value_and_grad(loss))
    return lambda: {
        k: np.asarray(v)[None] for k, v in zip(("value", "gradient"), both(X, Y), strict=True)
    }


def ours(job):
    import jaxglm

    return lambda X, y: jaxglm.fit(X, y, job.family).coef


def glmax(job):
    import jax.numpy as jnp

    fit = peers.glmax_function(job)
    return lambda X, y: fit(jnp.column_stack([jnp.ones(len(X)), X]), y)[0]


def optimistix(job):
    import jax
    import jax.numpy as jnp
    import lineax
    import optimistix as optx

    def score(coef, data):
        design, y = data
        return design.T @ (jax.nn.sigmoid(design @ coef) - y)

    def fit(X, y):
        design = jnp.column_stack([jnp.ones(len(X)), X])
        newton, start = optx.Newton(1e-6, 1e-6), jnp.zeros(design.shape[1])
        tags = frozenset({lineax.positive_semidefinite_tag})
        return optx.root_find(score, newton, start, (design, y), tags=tags).value

    return fit


def mapped(own_X, fitter, job):
    """Coefficients and standard errors under a caller's jit and vmap."""
    import jax

    jax.config.update("jax_enable_x64", True)
    X, Y = simulate(job)
    fit = jax.jit(jax.vmap(fitter(job), (0 if own_X else None, 0)))
    X = X if fitter is ours_with_errors else peers.with_intercept(X)
    X, Y = jax.device_put((np.tile(X, (job.k, 1, 1)) if own_X else X, Y.T))
    return lambda: dict(zip(("coef", "se"), jax.device_get(fit(X, Y)), strict=True))


def ours_with_errors(job):
    import jaxglm

    return lambda X, y: attrgetter("coef", "se")(jaxglm.fit(X, y, job.family))


def under_vmap(title, job, own_X):
    ours = Contender("jaxglm", partial(mapped, own_X, ours_with_errors))
    return Suite(
        title, [job], ours, [Contender("glmax", partial(mapped, own_X, peers.glmax_function))]
    )


def descent(job):
    import jaxglm

    X, Y = simulate(job)
    solver = jaxglm.Descent(covariance=False, tol=1e-6)
    return lambda: {"coef": jaxglm.fit(X, Y[:, 0], job.family, solver=solver).coef[None]}


def lbfgs(job):
    from sklearn.linear_model import LogisticRegression

    X, Y = simulate(job)
    model = LogisticRegression(alpha=0, tol=1e-8, max_iter=1000)
    return lambda: {"coef": np.append(model.fit(X, Y[:, 0]).intercept_, model.coef_)[None]}


JOBS = [Job("binomial", "logit", 10_000, 50), Job("binomial", "logit", 200, 16, 256)]
OURS = Contender("jaxglm", partial(timed, ours))

SUITES = [
    Suite(
        "Value and gradient",
        JOBS,
        OURS,
        [Contender(peer.__name__, partial(timed, peer)) for peer in (glmax, optimistix)],
    ),
    Suite(
        "Value and gradient against the fit alone",
        JOBS,
        OURS,
        [Contender("jaxglm without the gradient", partial(timed, ours, differentiate=False))],
    ),
    under_vmap("A caller's vmap on one X", Job("poisson", "log", 2_000, 10, 1_000), False),
    under_vmap("A caller's vmap, each with its own X", Job("poisson", "log", 500, 8, 2_000), True),
    Suite(
        "Descent() without standard errors",
        [Job("binomial", "logit", n, p) for n, p in [(1_000, 10), (100_000, 50), (20_000, 2_000)]],
        Contender("jaxglm", descent),
        [Contender("scikit-learn's lbfgs", lbfgs)],
    ),
]
