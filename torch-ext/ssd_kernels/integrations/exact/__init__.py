"""`switch(model, exact=True)`: a whole transformers model whose bits ignore the batch, padding, packing and cache.

rules.py gives each module a subclass, or refuses it. The base model's (model.py) drops the padding, and hands every
layer a `Batch`, which says where the sequences lie and holds their memory. The decoder layers keep transformers' code,
which only adds and scales elements. All that sums over a row or a sequence is replaced (modules.py, experts.py).
"""
