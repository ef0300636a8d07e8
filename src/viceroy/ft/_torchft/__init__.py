"""The all-reduces and the state transfer behind TorchFT's `Manager`."""
