"""One fit to rows that are spread over several machines, and a batch shared out between them.

Run it once on each:  python many_machines.py COORDINATOR_HOST:PORT N_PROCESSES THIS_PROCESS
"""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

import jaxglm

address, count, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
jax.config.update("jax_enable_x64", True)

# Simulated here, the same everywhere. In real use each machine would read only its share.
rng = np.random.default_rng(0)
X = rng.normal(size=(4800, 3))
Y = rng.poisson(np.exp(1 + X @ rng.normal(0, 0.2, (3, 24)))).astype(float)

# Rows: each machine holds some, and they exchange only sums of the size of X'X.
rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
X_spread, y_spread = (
    jax.make_array_from_process_local_data(rows, np.split(values, count)[rank])
    for values in (X, Y[:, 0])
)
coef = np.asarray(jaxglm.fit(X_spread, y_spread, "poisson").coef)

# Responses: each machine fits its own, on all of its devices.
mine = jaxglm.fit(X, np.split(Y, count, axis=1)[rank], "poisson")
coefs = multihost_utils.process_allgather(mine.coef, tiled=True)

print("One fit, by rows:", coef.round(4))
print("A batch, by responses:", coefs.shape)
alone = jaxglm.fit(X, Y[:, 0], "poisson").coef
print("Equal to one machine's fit:", np.allclose([coef, coefs[0]], alone, rtol=1e-9))
