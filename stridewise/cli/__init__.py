"""The command line, with a module for each command. Heavy imports wait until a command runs."""
