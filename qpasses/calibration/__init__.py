"""From a float model and sample data to a Q/DQ graph."""
