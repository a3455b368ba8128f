"""`restante lab`: the delivery promises, measured."""
