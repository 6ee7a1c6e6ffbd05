"""Tests of rehearsal, and of the baselines on its reservoir."""
