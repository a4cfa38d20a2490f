"""Attention over paged keys and values: the plan, the pool, the routes and their kernels."""
