"""Turn detection: whether someone speaks, and whether they have finished."""
