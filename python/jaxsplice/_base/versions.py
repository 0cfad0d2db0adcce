"""The newest JAX that the tests have passed on. Importing this warns about a newer one."""

import warnings

import jax

NEWEST = "0.12.2"  # pyproject.toml declares the same, and a test holds the two together

if jax.__version_info__[:3] > tuple(map(int, NEWEST.split("."))):
    warnings.warn(
        f"jaxsplice has been tested up to JAX {NEWEST}, but JAX {jax.__version__} is installed. To see what works, run "
        f"`python -m jaxsplice doctor`. If something fails, upgrade jaxsplice, or run `pip install jax=={NEWEST}`",
        stacklevel=1,
    )
