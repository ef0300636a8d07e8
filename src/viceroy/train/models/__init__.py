"""The models that `viceroy train` trains: our own Llama, and any causal one of `transformers`."""
