"""Simulated servers and made-up inputs that the tests and the benchmarks both use."""
