"""What a trainer tells whoever samples its stack, without either importing the other."""

in_micro_batches = False
