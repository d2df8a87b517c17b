"""One package for each older toolkit. The engine reaches them through `late_names` alone."""
