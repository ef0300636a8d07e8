"""What the fork server of the trainers and the evaluator imports."""

PRELOAD = ["viceroy.train.warm"]
