"""What the console's page asks for. It goes through the same operations as the command line."""
