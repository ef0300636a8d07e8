"""`--fault`: causes real faults on purpose."""
