"""The command line: arguments and printing. recipes/ and bench/ do the work."""
