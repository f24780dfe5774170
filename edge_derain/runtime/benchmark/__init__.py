"""Latency and throughput measurements for the `bench` command."""
