"""MJX: 64 humanoids that fall over, stepped from Python. Prints their mean height."""

import pathlib

import jax
import mujoco
import numpy as np
from mujoco import mjx

WORLDS = 64

spec = mujoco.MjModel.from_xml_path(str(pathlib.Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"))
model, start = mjx.put_model(spec), mjx.make_data(spec)
rng = np.random.default_rng(0)
worlds = jax.vmap(lambda qvel: start.replace(qvel=qvel))(rng.normal(0, 0.1, (WORLDS, spec.nv)).astype(np.float32))
step = jax.jit(jax.vmap(mjx.step, (None, 0)))
heights = []
for _ in range(7000):
    worlds = step(model, worlds.replace(ctrl=rng.uniform(-0.3, 0.3, (WORLDS, spec.nu)).astype(np.float32)))
    heights.append(np.asarray(worlds.qpos)[:, 2].mean())
print(np.mean(heights))
