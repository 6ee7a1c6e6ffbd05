"""Tables, charts, JSON files and the benchmarks page."""
