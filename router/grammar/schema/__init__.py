"""JSON schemas: writing the grammar of one, and validating a finished reply against one.

llguidance has a compiler of its own, `%json`, but it forbids much valid JSON: `\\/` anywhere,
`\\u00fc` in a name or under a pattern, and an exponent in a number that has bounds. A model that
is stopped halfway through such a spelling writes a different value. So Baton writes the grammar.

    normal ─┬─▶ shapes ─▶ compiler ─▶ objects, arrays, strings, numbers ─▶ rules
            └─▶ validation
"""
