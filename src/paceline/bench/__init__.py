"""`paceline bench`: runs a suite of benchmarks. Only `worker` imports torch."""
