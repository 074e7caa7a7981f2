"""The grammar of a turn, in llguidance's Lark syntax.

Schemas are compiled here and not by llguidance's `%json`, which fixes the order of keys, refuses
`\\u` escapes, rejects valid numbers near a fractional bound, and cannot write K3's arguments.
"""
