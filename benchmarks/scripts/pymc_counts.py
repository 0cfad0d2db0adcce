"""PyMC: two chains on a negative binomial regression, by its NumPyro back end. Prints the mean of the dispersion."""

import numpy as np
import pymc as pm

ROWS, GROUPS = 4000, 45

rng = np.random.default_rng(0)
group, features = rng.integers(0, GROUPS, ROWS), rng.normal(size=(ROWS, 8))
rates = np.exp(rng.normal(1, 0.5, GROUPS)[group] + features @ rng.normal(0, 0.2, 8))
counts = rng.negative_binomial(4, 4 / (4 + rates))
with pm.Model():
    level = pm.Normal("level", pm.Normal("mean", 0, 2), pm.HalfNormal("spread", 1), shape=GROUPS)
    weights, dispersion = pm.Normal("weights", 0, 1, shape=8), pm.Exponential("dispersion", 1)
    pm.NegativeBinomial("counts", mu=pm.math.exp(level[group] + features @ weights), alpha=dispersion, observed=counts)
    trace = pm.sample(15_000, tune=3000, chains=2, nuts_sampler="numpyro", random_seed=0)
print(float(trace.posterior["dispersion"].mean()))
