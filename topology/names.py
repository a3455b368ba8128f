"""Turns any name into one that a file system, a broker or a database takes.

The results name files, streams and classes that users have stored, so no caller's arguments may ever change.
"""

import hashlib
import re


def slug(name: str, filler: str, keep: str = "A-Za-z0-9") -> str:
    """The readable part: `filler` stands for each run of characters that are not in the class `keep`."""
    return re.sub(f"[^{keep}]+", filler, name)


def fingerprint(name: bytes, size: int) -> str:
    """The part that tells apart names with the same slug, as `size` bytes in hex."""
    return hashlib.blake2b(name, digest_size=size).hexdigest()
