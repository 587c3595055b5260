"""vLLM's and SGLang's flags, and what each means here.

`table.py` lists them, `translate.py` applies that to a command line, and `page.py` makes the docs.
"""
