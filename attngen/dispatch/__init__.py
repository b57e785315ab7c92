"""From a checked call to a launch: its device, schedule and program."""
