"""Run and edit PyTorch models. This is loaded only when such a model is passed."""
