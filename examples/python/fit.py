"""Fits a line to data that is spread over the ranks: rcx run -n 4 examples/python/fit.py"""

import numpy as np
import rcx

world = rcx.world()
random = np.random.default_rng(world.rank)
inputs = random.normal(size=(1000, 2))
targets = inputs @ [3.0, -2.0]

weights = np.zeros(2)
for _ in range(100):
    gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
    world.all_reduce(gradient, op="avg")
    weights -= 0.2 * gradient

if world.rank == 0:
    print(f"{world.size} ranks found {weights.round(3).tolist()}")
