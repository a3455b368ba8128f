"""The keys under which a feed stores what it knows of files, beside the digests of their content."""

import hashlib
import os

from restante.connectors.folders.watching import Found


def of_name(name: str) -> str:
    """Short, and never equal to the digest of a file's content."""
    return hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()


def passed_over(name: str) -> str:
    return of_name(f"{name}\0passed over")  # no file has such a name


def replaced(name: str) -> str:
    """For the version that the file had before it was last rewritten."""
    return of_name(f"{name}\0replaced")


def last_copy(log: str) -> str:
    """For the file that was read last of those that are numbered after this one."""
    return of_name(f"{log}\0last copy")


def earlier(digest: str) -> str:
    """For content that lay outside the pattern at the first start."""
    return of_name(f"{digest}\0earlier")


def of_inode(file: Found) -> str:
    return of_name(f"{file.stamp.inode}\0inode")
