"""`kimi-serve size`: the real admission, in front of modelled Engines, in virtual time."""
