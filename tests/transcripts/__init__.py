"""Stories of one ledger, as text files of commands and what they print. interpreter.py explains the commands."""
