"""Files, devices, memory and progress bars."""
