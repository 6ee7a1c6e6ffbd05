"""Private helpers that every transformation shares."""
