"""What operators see and do. The command line, the console and the testing kit all go through here."""
