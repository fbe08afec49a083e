"""The benchmark behind contrib/bench/run."""
