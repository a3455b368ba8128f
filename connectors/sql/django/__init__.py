"""Django: a database as its settings describe it, and its ORM on a target's connection."""
