"""The work of each actor: read the store, apply the rules, commit, and name who should look next."""
