"""Everything that imports PyTorch. It is loaded only when such a model is passed."""
