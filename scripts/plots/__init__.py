"""These modules draw for the plot scripts and for report.py. All but command.py need matplotlib."""
