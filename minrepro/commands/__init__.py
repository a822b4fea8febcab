"""One file for each command, without its command line, and what they share."""
