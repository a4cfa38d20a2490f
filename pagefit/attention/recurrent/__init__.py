"""Gated delta layers, which keep a state of fixed size for each sequence in place of its keys."""

from pagefit.attention.recurrent.check import self_check_error, write_error
from pagefit.attention.recurrent.mixer import Filters, mix
from pagefit.attention.recurrent.rule import has_kernel
from pagefit.attention.recurrent.states import StateBatch, StatePool

__all__ = [
    "Filters",
    "StateBatch",
    "StatePool",
    "has_kernel",
    "mix",
    "self_check_error",
    "write_error",
]
