"""The all-reduce's buffers: their layout and formats, and the NCCL and Gloo backend."""
