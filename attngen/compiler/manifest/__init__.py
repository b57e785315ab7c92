"""All that a host needs to launch a program."""
