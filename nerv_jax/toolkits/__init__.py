"""One package for each older toolkit. The engine reaches them through `toolkit_tables` alone."""
