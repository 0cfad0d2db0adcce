"""NumPyro: four chains of NUTS with a progress bar, on a hierarchical regression. Prints the mean of the noise."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

ROWS, GROUPS = 5000, 45


def model(group, dose, features, response):
    means = numpyro.sample("means", dist.Normal(0, 5).expand([2]))
    spreads = numpyro.sample("spreads", dist.HalfNormal(2).expand([2]))
    with numpyro.plate("groups", GROUPS):
        level = numpyro.sample("level", dist.Normal(means[0], spreads[0]))
        slope = numpyro.sample("slope", dist.Normal(means[1], spreads[1]))
    weights = numpyro.sample("weights", dist.Normal(0, 2).expand([features.shape[1]]))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    numpyro.sample(
        "response", dist.Normal(level[group] + slope[group] * dose + features @ weights, noise), obs=response
    )


rng = np.random.default_rng(0)
group, dose, features = rng.integers(0, GROUPS, ROWS), rng.normal(size=ROWS), rng.normal(size=(ROWS, 8))
response = rng.normal(1, 0.7, GROUPS)[group] + rng.normal(-0.5, 0.3, GROUPS)[group] * dose
response += features @ rng.normal(size=8) + rng.normal(0, 0.8, ROWS)
mcmc = MCMC(NUTS(model), num_warmup=2000, num_samples=10_000, num_chains=4, chain_method="sequential")
mcmc.run(jax.random.key(0), group, dose, features, response)
print(mcmc.get_samples()["noise"].mean())
