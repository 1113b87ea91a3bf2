"""What only training needs. `loop.py` is the middle of it, and `train.py` sets that up."""
