"""A kernel as C: the same emitters as for machine code, with another `Writer`."""
