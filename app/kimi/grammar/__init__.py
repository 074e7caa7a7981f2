"""A turn's grammar, as an xgrammar structural tag over token ids.

Schemas are compiled here, not by xgrammar's `json_schema`, which fixes the order of keys (or else
stops checking `required`) and forbids escapes in strings of bounded length. A model that writes
its keys in another order would then silently lose arguments.
"""
