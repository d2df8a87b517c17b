"""Models as files that run without this library. A package `export` would hide `nj.export`."""
