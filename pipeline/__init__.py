"""Everything between files, simulators and tensors."""
