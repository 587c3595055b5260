"""Matrix products with quantized weights. Start with `matrix.py`.

There are two ways, and a matrix always takes the same one, whatever the batch:

- `integers.py` rounds the rows to 8 bits, and multiplies them with integer weights in registers.
- `unpacking.py` widens a piece of the weights in the cache, for the products of wide weights.

Each is compiled only for the forms that a model has, and the program calls it by its address.
"""
