"""`viceroy train`: a language model trained through faults. Importing it loads neither torch nor the core."""
