"""Methods and training loops. They depend on no scenario, cache or output format."""
