"""Pipeline parallelism: splitting a model into stages, and running one stage of a step."""
