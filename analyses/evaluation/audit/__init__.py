"""The parts of an audit: nested choices, kinds of rows, and where the probe errs."""
