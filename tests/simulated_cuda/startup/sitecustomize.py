"""Python imports this at its start, so every process of a job gets the device."""

import simulated_cuda

if simulated_cuda.is_active():
    simulated_cuda.install()
