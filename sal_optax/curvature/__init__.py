"""Low-rank curvature factors: their estimation and application."""
