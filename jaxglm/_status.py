"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. A batch, or a fit under a JAX transformation, holds these as integers.

    >>> jaxglm.fit([[1.0], [2.0], [3.0]], [2, 3, 7], "poisson").status
    <Status.CONVERGED: 0>
    """

    CONVERGED = 0
    """The optimum, to tolerance."""
    BOUNDARY = 1
    """The optimum is on the edge of the valid means. Wald quantities are NaN."""
    SEPARATED = 2
    """No finite estimate exists. Wald quantities are NaN for the `diverged` coefficients."""
    NOT_CONVERGED = 3
    """Out of iterations, or stalled. Wald quantities are NaN."""
    INVALID_INPUT = 4
    """NaN, a negative weight, no rows, or a response outside the family's support."""


class FitWarning(UserWarning):
    """Trouble with a fit, given once per call. Filter it like any other warning.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
    ...     jaxglm.fit([[1.0], [2.0]], [0, 1], "binomial").status.name
    'SEPARATED'
    """
