"""One step of `Job`'s loop, from the assignment of micro-batches to the commit."""
