"""Turns users' messages into bytes and back.

Publishing: `drafts` cuts a stream of messages into batches, and `codec` checks each batch and packs it as a frame
(`frames`). Receiving: `reading` makes objects or rows from a frame. JSON and msgpack from outside come in through
`splitting`, `documents` and `json_messages`. `shapes` knows what each annotation allows.
"""
