"""jmoe beside its peers and the hardware floor. Run `python -m bench --help`."""
